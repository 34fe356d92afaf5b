"""Which model an artefact was made with: its weights, their type, and the edits that were in force."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from .. import private
from ..errors import ParascopeError
from ..files.hashing import digest, known_digest, tensor_hash

OPAQUE = "opaque"
"""The edits of a function or of a user's own kind of intervention, which nothing can tell from other such edits."""

# A spot check reads a tensor of up to this many elements whole.
_SMALL = 2**15


@dataclass(frozen=True)
class ModelIdentity:
    """What a stored result records of the model that made it.

    Args:
        name: The hub name or folder. It is only shown, never compared.
        revision: The hub commit, if there is one.
        processing: 'unprocessed', or 'processed' once TransformerLens has folded or centred the weights.
        fingerprint: A hash of every parameter, rounded to bfloat16, so it is the same in bfloat16 and float32.
        dtype: The type that the model ran in.
        checksum: A hash of every parameter's exact bits.
        model_class: 'TransformerBridge' or 'HookedTransformer', which lay out the same weights differently.
        signs: A hash of signs in the attention and MLP matrices, which is the same in any type and class. A file of
            version 1 has it as its `fingerprint`, and nothing after that.
        edits: A hash of the hooks in force, 'opaque' if one cannot be hashed, or None if there were none.
    """

    name: str
    revision: str | None
    processing: str
    fingerprint: str
    dtype: str | None = None
    checksum: str | None = None
    model_class: str | None = None
    signs: str | None = None
    edits: str | None = None

    def __str__(self) -> str:
        exact = f", {self.checksum} in {self.dtype}" if self.checksum else ""
        return f"{self.name} ({self.processing} weights {self.fingerprint}{exact})"

    def matches(self, other: "ModelIdentity") -> bool:
        """Whether `other` has the same weights, by the strictest hash that the two can share. Edits do not count.

        Args:
            other: The model to compare with.
        """
        if self.processing != other.processing:
            return False
        if self.model_class and self.model_class == other.model_class:
            if self.dtype == other.dtype:
                return self.checksum == other.checksum
            if "float16" not in (self.dtype, other.dtype):  # which rounds in another way than bfloat16
                return self.fingerprint == other.fingerprint
        return (self.signs or self.fingerprint) == (other.signs or other.fingerprint)

    def require(self, other: "ModelIdentity", artefact: str) -> None:
        """Refuse to use `artefact`, which came from this model, with `other` weights.

        Args:
            other: The model at hand.
            artefact: What came from this model, for the message.
        """
        if not self.matches(other):
            raise ParascopeError(
                f"{artefact} came from {self} and cannot be used with {other}. "
                "Load the model that it came from, or make it again with this one."
            )

    def require_same_edits(self, other: "ModelIdentity", artefact: str) -> None:
        """Refuse to resume or add to `artefact` unless `other` has the same weights and provably the same edits.

        Args:
            other: The model at hand.
            artefact: What came from this model, for the message.
        """
        self.require(other, artefact)
        if self.edits != other.edits or self.edits == OPAQUE:
            raise ParascopeError(
                f"{artefact} was made {_under(self.edits)}, and the model now runs {_under(other.edits)}. "
                "Use the same built-in interventions as then, or make it anew in another place."
            )


def _under(edits: str | None) -> str:
    if edits == OPAQUE:
        return "under a hook whose code cannot be compared"
    return f"under the hooks {edits}" if edits else "with no hooks"


@dataclass(frozen=True)
class _Spots:
    versions: list[tuple[int, int]]
    """Each tensor's address, and torch's count of the edits to it."""
    samples: dict[tuple[torch.device, torch.dtype], str]


@dataclass
class _Watched:
    first_spots: _Spots
    first_signs: str
    spots: _Spots | None = None
    identity: ModelIdentity | None = None


_watched: WeakKeyDictionary[nn.Module, _Watched] = WeakKeyDictionary()


def watch(model: Any) -> _Watched:
    """Note how the model is now, at the cost of a spot check, so that `signs` can show later edits that it misses."""
    if model not in _watched:
        _watched[model] = _Watched(_spot_check(model), _hash_signs(model))
    return _watched[model]


def identify(model: Any, hooks: Sequence[Any] = (), *, reread: bool = False) -> ModelIdentity:
    """The identity of a TransformerLens model under these hooks.

    The weights are read whole at first, and again when a spot check finds a change. The check sees any edit that
    torch records, and through `.data` any that covers a row or column of a matrix, or is in a small tensor.
    `reread` reads them whole regardless, as is done before work is stored or used again.
    """
    state, spots = watch(model), _spot_check(model)
    if state.identity is None or reread or spots != state.spots:
        state.identity, state.spots = _read_weights(model, state, spots), spots
    return replace(state.identity, name=model.cfg.model_name, edits=_hash_edits(hooks) if hooks else None)


def _hash_edits(hooks: Sequence[Any]) -> str:
    is_data = not any(callable(hook) or isinstance(hook, tuple | list) for hook in hooks)
    return ((is_data and known_digest(list(hooks))) or OPAQUE)[:12]


def is_processed(model: Any) -> bool:
    """Whether TransformerLens has folded or centred the weights."""
    if _is_bridge(model):
        return private.has_processed_weights(model)
    writer = model.blocks[0].attn.W_O.detach().float()
    centred = writer.mean(dim=-1).abs().mean() < 1e-3 * writer.abs().mean()
    return str(model.cfg.normalization_type).endswith("Pre") or bool(centred)


def _is_bridge(model: Any) -> bool:
    return hasattr(model, "original_model")


def _root(model: Any) -> nn.Module:
    return model.original_model if _is_bridge(model) else model


def _weights_by_module(model: Any) -> Iterator[tuple[nn.Module, list[str]]]:
    """Some biases are buffers. The other buffers follow from the configuration, or change with the input's length."""
    for module, parameters, buffers in private.weight_holders(_root(model)):
        biases = {name: buffer for name, buffer in buffers.items() if name.endswith("bias")}
        yield module, [name for name, weight in (parameters | biases).items() if weight is not None]


def _spot_check(model: Any) -> _Spots:
    weights = [getattr(module, name) for module, names in _weights_by_module(model) for name in names]
    weights = [weight for weight in weights if not weight.is_meta]
    samples: dict[Any, list[Tensor]] = {}
    for weight in map(Tensor.detach, weights):
        sample = weight.flatten() if weight.numel() <= _SMALL else weight.take(_diagonals(weight.shape, weight.device))
        samples.setdefault((weight.device, weight.dtype), []).append(sample)
    versions = [(weight.data_ptr(), private.edit_count(weight)) for weight in weights]
    return _Spots(versions, {place: tensor_hash(torch.cat(parts)) for place, parts in samples.items()})


@lru_cache(maxsize=256)
def _diagonals(shape: torch.Size, device: torch.device) -> Tensor:
    """Flat indices that meet every row and every column of each matrix."""
    longest = min(shape[-2:]) if len(shape) > 1 else 1
    step = next(step for step in range(longest, 0, -1) if math.gcd(step, shape[-1]) == 1)
    return torch.arange(0, shape.numel(), step, device=device)


def _read_weights(model: Any, state: _Watched, spots: _Spots) -> ModelIdentity:
    processing, root = "processed" if is_processed(model) else "unprocessed", _root(model)
    checksum, before = _hash_weights(model, None), state.identity
    if before and (before.checksum, before.processing) == (checksum, processing):
        return before
    signs, first = _hash_signs(model), state.first_spots.samples
    if signs == state.first_signs and first.keys() == spots.samples.keys() and first != spots.samples:
        signs = checksum  # so that the edited model passes for the unedited one in no class, type or version
    is_rounded = all(weight.dtype == torch.bfloat16 for weight in root.parameters())
    return ModelIdentity(
        model.cfg.model_name,
        getattr(model.cfg, "revision", None),
        processing,
        checksum if is_rounded else _hash_weights(model, torch.bfloat16),
        str(next(root.parameters()).dtype).removeprefix("torch."),
        checksum,
        "TransformerBridge" if _is_bridge(model) else "HookedTransformer",
        signs,
    )


def _hash_weights(model: Any, dtype: torch.dtype | None) -> str:
    hashes = []
    for module, names in _weights_by_module(model):
        with align_module_device(module):  # it brings in weights that a device map has offloaded
            hashes += [
                tensor_hash(weight, dtype if weight.is_floating_point() else None)
                for weight in (getattr(module, name) for name in names)
                if weight.ndim > 1 or weight.any()  # TransformerLens adds zero biases, and not in every release
            ]
    return digest(hashes)[:12]


def _hash_signs(model: Any) -> str:
    cfg, counts = model.cfg, [count for block in model.blocks for count in _sign_counts(block)]
    architecture = getattr(cfg, "architecture", None) or cfg.original_architecture
    return hashlib.sha256(repr([architecture, cfg.n_layers, counts or cfg.model_name]).encode()).hexdigest()[:12]


def _sign_counts(block: nn.Module) -> Iterator[int]:
    """Negative weights in a slice of each matrix. Training changes these counts, and a change of type does not."""
    with ExitStack() as stack:
        for module in block.modules() if any(weight.is_meta for weight in block.parameters()) else ():
            stack.enter_context(align_module_device(module))
        for part, names, rows in (("attn", ("W_Q", "W_K", "W_V", "W_O"), 1), ("mlp", ("W_in", "W_out"), 128)):
            for name in names:
                # TransformerLens has no such view of latent attention, or of layers with shapes of their own.
                with suppress(AttributeError, NotImplementedError, TypeError, ValueError):
                    yield int(getattr(getattr(block, part), name)[:rows].signbit().count_nonzero())


def require_sites(needed: Sequence[str], held: Sequence[str], user: str, holder: str) -> None:
    missing = [site for site in needed if site not in held]
    if missing:
        raise ParascopeError(
            f"{user} needs {summarise_sites(missing)}, but {holder} holds {summarise_sites(held)}. "
            "Capture again with the sites that it needs, which are in its `.sites`."
        )


def summarise_sites(sites: Sequence[str]) -> str:
    if len(sites) <= 4:
        return ", ".join(sites) or "no sites"
    return f"{sites[0]}, {sites[1]} ... {sites[-1]} ({len(sites)} sites)"
