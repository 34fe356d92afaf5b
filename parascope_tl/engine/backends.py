"""Everything that differs between TransformerBridge, HookedTransformer and a model under an adapter."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge
from transformers import GenerationConfig

from .. import private
from ..errors import ParascopeError
from ..hooks.hook_points import STREAM
from ..hooks.identity import is_processed
from .kv_cache import KVCache, ModelCache
from .masks import CustomMask
from .unbridged import UnbridgedModel

Tokens = Int[Tensor, "batch token"]
Mask = Bool[Tensor, "batch key"]
Logits = Float[Tensor, "batch token vocab"]
AnyCache = KVCache | ModelCache | None
OnCall = Callable[[Tensor, Tensor | None, int | None], None]
"""Receives a call's tokens, its attention mask if it has one, and how many tokens are cached if that is known."""


def call_transformers(
    model: Any, tokens: Tokens, mask: Mask | CustomMask, positions: Tokens, cache: AnyCache, columns: Tensor | None
) -> Logits:
    """Logits of these columns, or of all."""
    name = _cache_argument(type(model).forward)
    # A model with no attention takes a mask for its new tokens only.
    if name == "cache_params" and isinstance(mask, Tensor) and mask.ndim == 2:
        mask = mask[:, -tokens.shape[1] :]
    output = model(
        input_ids=tokens,
        attention_mask=mask,
        position_ids=positions,
        use_cache=cache is not None,
        # Indices, not a count: for a slice of the states, torch copies a frozen unembedding once per row.
        logits_to_keep=0 if columns is None else columns,
        output_attentions=False,
        **{name: cache.state if isinstance(cache, ModelCache) else cache},
    )
    if isinstance(cache, ModelCache):
        cache.state = output[name]
    logits = output.logits
    return logits if columns is None or logits.shape[1] == len(columns) else logits[:, columns.to(logits.device)]


@cache
def _cache_argument(forward: Callable[..., Any]) -> str:
    return "cache_params" if "cache_params" in inspect.signature(forward).parameters else "past_key_values"


class Backend(ABC):
    config: Any = None
    """The transformers config, if there is one."""
    generation_config: Any

    def __init__(self, model: Any, root: nn.Module) -> None:
        self.model = self.base_model = model
        """The TransformerLens model, and the one whose identity it has: under an adapter, the one beneath."""
        self.root: Any = root
        """The module that holds every weight."""

    @abstractmethod
    def forward(
        self, tokens: Tokens, mask: Mask | CustomMask, positions: Tokens, cache: AnyCache, columns: Tensor | None
    ) -> Logits:
        """A pass in which every hook point fires."""

    @abstractmethod
    def watch_calls(self, on_call: OnCall) -> list[RemovableHandle]:
        """Report the calls that a user makes on the model directly."""

    @abstractmethod
    def embedding(self) -> Float[Tensor, "vocab d_model"]: ...

    @abstractmethod
    def unembedding(self) -> tuple[nn.Module, Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"] | None]:
        """The module that makes the logits, with its weight and bias."""

    def is_split(self) -> bool:
        """Whether a device map has put its parts in several places."""
        return len(set(getattr(self.root, "hf_device_map", {}).values())) > 1


class BridgeBackend(Backend):
    def __init__(self, model: Any) -> None:
        super().__init__(model, model.original_model)
        self.config, self.generation_config = self.root.config, self.root.generation_config
        require_causal(self.config, model.cfg.model_name)

    def forward(
        self, tokens: Tokens, mask: Mask | CustomMask, positions: Tokens, cache: AnyCache, columns: Tensor | None
    ) -> Logits:
        return call_transformers(self.root, tokens, mask, positions, cache, columns)

    def watch_calls(self, on_call: OnCall) -> list[RemovableHandle]:
        def report(module: nn.Module, args: tuple, kwargs: dict) -> None:
            inputs = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
            cache = kwargs.get("past_key_values")
            tokens = next(given for given in inputs if given is not None)
            cached = 0 if cache is None else cache.get_seq_length()
            on_call(tokens, kwargs.get("attention_mask"), cached if kwargs.get("cache_params") is None else None)

        return [self.root.register_forward_pre_hook(report, with_kwargs=True)]

    def embedding(self) -> Float[Tensor, "vocab d_model"]:
        return self.root.get_input_embeddings().weight

    def unembedding(self) -> tuple[nn.Module, Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"] | None]:
        head: Any = private.unwrapped(self.root.get_output_embeddings())
        return head, head.weight, head.bias


def require_causal(config: Any, name: str) -> None:
    if config.is_encoder_decoder or "MaskedLM" in str(config.architectures):
        raise ParascopeError(f"{name} has an encoder, so it does not only predict the next token. Use a causal model.")


class AdapterBackend(BridgeBackend):
    """An unbridged copy that an adapter may wrap, with hook points of its own on the residual stream."""

    def __init__(self, base: Backend) -> None:
        if not isinstance(base, BridgeBackend) or is_processed(base.base_model):
            raise ParascopeError("LoRA training needs a TransformerBridge on unprocessed weights. Use Scope.load.")
        self.unbridged = UnbridgedModel(base.root, merge=True)
        for module in self.unbridged.model.modules():  # PEFT freezes what it wraps, but must not freeze the user's
            for name, weight in module.named_parameters(recurse=False):
                if weight.requires_grad:
                    module.register_parameter(name, nn.Parameter(weight.data, requires_grad=False))
        super().__init__(_HookPointsOnly(base.model, self.unbridged))
        self.base_model = base.base_model

    def forward(
        self, tokens: Tokens, mask: Mask | CustomMask, positions: Tokens, cache: AnyCache, columns: Tensor | None
    ) -> Logits:
        with self.unbridged.relaying(self.unbridged.places):
            return super().forward(tokens, mask, positions, cache, columns)


class _HookPointsOnly(nn.Module):
    """As much of TransformerLens's interface as the engine uses."""

    def __init__(self, bridge: Any, unbridged: UnbridgedModel) -> None:
        super().__init__()
        self.original_model, self.cfg, self.tokenizer = unbridged.model, bridge.cfg, None
        self.hook_dict, places = {}, {}
        for name, original in bridge.hook_dict.items():
            if name.rpartition(".")[2] in STREAM and original in unbridged.places:
                point = self.hook_dict[name] = HookPoint()
                point.name, places[point] = name, unbridged.places[original]
        self.points, unbridged.places = nn.ModuleList(places), places

    def add_hook(self, name: str, hook: Any) -> None:
        self.hook_dict[name].add_hook(hook)


class HookedBackend(Backend):
    def __init__(self, model: Any) -> None:
        super().__init__(model, model)
        try:
            self.generation_config = GenerationConfig.from_pretrained(model.tokenizer.name_or_path)
        except (OSError, ValueError, AttributeError):  # many models ship none
            self.generation_config = GenerationConfig()

    def forward(self, tokens: Tokens, mask: Any, positions: Tokens, cache: Any, columns: Tensor | None) -> Logits:
        lens_cache = None if cache is None else _LensCache(cache, mask.long(), self.model.cfg)
        kept = slice(None) if columns is None else columns
        with self.model.unembed.register_forward_pre_hook(lambda _, args: args[0][:, kept]):
            return self.model(tokens, attention_mask=mask[:, -tokens.shape[1] :].long(), past_kv_cache=lens_cache)

    def watch_calls(self, on_call: OnCall) -> list[RemovableHandle]:
        # `generate` and `run_with_hooks` bypass the model's own __call__, so listen at its first modules.
        embedded: list[Tensor] = []
        entry: Any = None

        def cached() -> int:
            return 0 if entry is None else entry.past_keys.shape[1]

        def before_model(module: nn.Module, args: tuple, kwargs: dict) -> None:
            nonlocal entry
            entry = None if kwargs.get("past_kv_cache") is None else kwargs["past_kv_cache"][0]

        def before_embed(module: nn.Module, args: tuple) -> None:
            embedded[:] = args[:1]
            # `generate` embeds each sampled token by itself, before the pass that takes the cache.
            on_call(args[0], None, cached() if args[0].shape[1] == 1 else 0)

        def before_block(module: nn.Module, args: tuple, kwargs: dict) -> None:
            nonlocal entry
            entry = kwargs.get("past_kv_cache_entry")
            tokens = embedded.pop() if embedded and embedded[0].shape == args[0].shape[:2] else args[0]
            on_call(tokens, kwargs.get("attention_mask"), cached())
            entry = (
                None if isinstance(entry, _LensCacheEntry) else entry
            )  # the cache of a pass of ours ends with that call

        return [
            self.model.register_forward_pre_hook(before_model, with_kwargs=True),
            self.model.embed.register_forward_pre_hook(before_embed),
            self.model.blocks[0].register_forward_pre_hook(before_block, with_kwargs=True),
        ]

    def embedding(self) -> Float[Tensor, "vocab d_model"]:
        return self.model.W_E

    def unembedding(self) -> tuple[nn.Module, Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"] | None]:
        return self.model.unembed, self.model.W_U.T, self.model.b_U


class _LensCache:
    """A KVCache in the shape that HookedTransformer asks for."""

    def __init__(self, cache: KVCache, mask: Int[Tensor, "batch key"], cfg: Any) -> None:
        self._cache, self._mask = cache, mask
        heads = cfg.n_key_value_heads or cfg.n_heads
        # Only its shape is read.
        self._past = torch.empty(len(mask), cache.get_seq_length(), heads, cfg.d_head, device="meta")

    def append_attention_mask(self, new_columns: Tensor) -> Int[Tensor, "batch key"]:
        return self._mask

    def __getitem__(self, layer: int) -> "_LensCacheEntry":
        return _LensCacheEntry(self._cache.layers[layer], self._past)


class _LensCacheEntry:
    def __init__(self, layer: Any, past_keys: Float[Tensor, "batch token head d_head"]) -> None:
        self._layer, self.past_keys = layer, past_keys

    def append(self, *states: Float[Tensor, "batch token head d_head"]) -> list[Tensor]:
        whole = self._layer.update(*(einops.rearrange(new, "b token head d -> b head token d") for new in states))
        return [einops.rearrange(held, "b head token d -> b token head d") for held in whole]


def is_lens_model(model: Any) -> bool:
    # By name, because TransformerLens 4 no longer has the class.
    return isinstance(model, TransformerBridge) or any(c.__name__ == "HookedTransformer" for c in type(model).__mro__)


def backend_of(model: Any) -> Backend:
    return BridgeBackend(model) if isinstance(model, TransformerBridge) else HookedBackend(model)
