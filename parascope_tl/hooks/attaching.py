"""Turning interventions into TransformerLens hooks, and putting those on a model and off again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from ..errors import ParascopeError
from . import positions
from .hook_points import HookPoints
from .interventions import AttentionBias, Hook, Intervention, Scaled
from .positions import Sequences, Targets, TokenIndices, TokenMap

CurrentPass = Callable[[], TokenMap | None]
"""Gives what the pass that is running holds, or None if that pass is not this hook's business."""


class PositionedHook(ABC):
    """A hook of ours. It knows which tokens it wants, so batches may be regrouped around it."""

    def __init__(self, site: str, current_pass: CurrentPass) -> None:
        self.site, self._current_pass = site, current_pass
        self.fired = False

    @abstractmethod
    def find(self, token_map: TokenMap) -> TokenIndices: ...

    @abstractmethod
    def apply(self, activation: Tensor, hook: Any, token_map: TokenMap, indices: TokenIndices) -> Tensor | None: ...

    def __call__(self, activation: Tensor, hook: Any) -> Tensor | None:
        self.fired = True
        token_map = self._current_pass()
        indices = token_map and self.find(token_map)
        return self.apply(activation, hook, token_map, indices) if token_map and indices else None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.site})"


class EditHook(PositionedHook):
    def __init__(self, site: str, current_pass: CurrentPass, intervention: Intervention, targets: Targets) -> None:
        super().__init__(site, current_pass)
        self.intervention, self.targets = intervention, targets

    def find(self, token_map: TokenMap) -> TokenIndices:
        return self.targets.find(token_map)

    def apply(self, activation: Tensor, hook: Any, token_map: TokenMap, indices: TokenIndices) -> Tensor:
        edited, sequences, intervention = activation.clone(), token_map.sequences, self.intervention
        view = positions.token_major(edited, token_map, self.site, hook)
        current = positions.read(view, indices, token_map, self.site)
        if isinstance(intervention, Scaled):
            intervention = intervention.for_tokens(indices.row, sequences.n_rows, current)
        if intervention.heads is None:
            new = intervention.edit(current, self._values(current, indices, sequences))
        else:
            chosen = self._head_mask(current, sequences.n_rows)[indices.row].unsqueeze(2).to(current.device)
            new = intervention.edit(current.clone(), self._values(current, indices, sequences)).where(chosen, current)
        positions.write(view, indices, token_map, self.site, new)
        return edited

    def signatures(self, sequences: Sequences) -> list[Hashable]:
        """Equal for the sequences that it edits alike."""
        edit, n_rows = self.intervention, sequences.n_rows
        per_row = [edit.value] if edit.value is not None and edit.value.ndim > 1 else []
        per_row += [edit.row_scales] if isinstance(edit, Scaled) and edit.row_scales is not None else []
        contents = [_row_contents(tensor) for tensor in per_row if len(tensor) == n_rows]
        contents += [list(map(tuple, heads))] if len(heads := _heads_by_row(edit.heads)) == n_rows else []
        rows = zip(self.targets.signatures(sequences), sequences.rows.tolist(), strict=True)
        return [(places, *(content[row] for content in contents)) for places, row in rows]

    def _values(self, current: Shaped[Tensor, "token ..."], indices: TokenIndices, sequences: Sequences) -> Tensor:
        value, rows = self.intervention.value, sequences.n_rows
        if value is None:
            return torch.zeros_like(current)
        shape, slots = tuple(current.shape[1:]), self.targets.table(sequences).shape[1]
        is_list = slots > 1 and not isinstance(self.targets.at, slice | positions.Selector)
        leading = tuple(value.shape[: max(value.ndim - len(shape), 0)])
        if len(leading) == 1:  # which axis that is follows from `at`, never from sizes that happen to match
            leading = (1, *leading) if is_list else (*leading, 1)
        leading = leading or (1, 1)
        if value.shape[-len(shape) :] != shape or leading not in {(1, 1), (1, slots), (rows, 1), (rows, slots)}:
            shapes = [shape, (slots if is_list else rows, *shape), (rows, slots, *shape)]
            raise ParascopeError(
                f"{self.intervention}: the value has the shape {tuple(value.shape)}. For {rows} rows and "
                f"{slots} positions, use one of the shapes {shapes}."
            )
        return value.reshape(*leading, *shape).expand(rows, slots, *shape)[indices.row, indices.slot].to(current)

    def _head_mask(self, current: Shaped[Tensor, "token head width"], rows: int) -> Bool[Tensor, "row head"]:
        if current.ndim != 3:
            raise ParascopeError(f"{self.site} has no head axis. Use `heads` at a site such as attn.hook_z.")
        by_row, count = _heads_by_row(self.intervention.heads), current.shape[1]
        if len(by_row) not in (1, rows):
            raise ParascopeError(f"{self.intervention}: `heads` has lists for {len(by_row)} rows, not for {rows}.")
        if wrong := [head for heads in by_row for head in heads if not 0 <= head < count]:
            raise ParascopeError(f"{self.site} has no head {wrong[0]}. Use heads from 0 to {count - 1}.")
        return torch.tensor([[head in heads for head in range(count)] for heads in by_row]).expand(rows, -1)


def _heads_by_row(heads: Any) -> list[list[int]]:
    heads = heads.tolist() if hasattr(heads, "tolist") else heads
    heads = [] if heads is None else [heads] if isinstance(heads, int) else list(heads)
    return [list(row) for row in heads] if heads and not isinstance(heads[0], int) else [heads]


def _row_contents(tensor: Tensor) -> Sequence[Hashable]:
    if tensor.requires_grad and torch.is_grad_enabled():  # equal rows still need a gradient each
        return range(len(tensor))
    flat = tensor.detach().cpu().reshape(len(tensor), -1).contiguous()
    return [row.tobytes() for row in flat.view(torch.uint8).numpy()]


class KeyBias:
    """An `AttentionBias` on a model. The engine puts it in the attention mask where it can."""

    def __init__(self, source: AttentionBias, targets: Targets) -> None:
        if targets.is_open_ended:
            raise ParascopeError("An AttentionBias needs positions that are known before the model writes.")
        self.source, self.targets = source, targets

    def signatures(self, sequences: Sequences) -> list[Hashable]:
        return self.targets.signatures(sequences)

    def of_keys(
        self, sequences: Sequences, owners: Int[Tensor, "batch key"], keys: Int[Tensor, "batch key"]
    ) -> Float[Tensor, "batch key"]:
        return torch.where(self.targets.slots_at(sequences, owners, keys) >= 0, float(self.source.bias), 0.0)


class ScoreBiasHook(PositionedHook):
    """The same bias at one layer's attention scores, for passes whose mask is not ours."""

    def __init__(self, site: str, current_pass: CurrentPass, bias: KeyBias) -> None:
        super().__init__(site, current_pass)
        self._bias = bias

    def find(self, token_map: TokenMap) -> TokenIndices:
        return TokenIndices.at((token_map.positions >= 0).nonzero(as_tuple=True))

    def apply(self, activation: Tensor, hook: Any, token_map: TokenMap, indices: TokenIndices) -> Tensor:
        # A sliding window's cache holds only the last keys.
        count, queries = activation.shape[-1], token_map.positions
        last_key = (queries - torch.arange(queries.shape[1])).masked_fill(queries < 0, -positions.NEVER).amax(dim=1)
        keys = last_key.unsqueeze(1) + torch.arange(queries.shape[1] - count, queries.shape[1])
        bias = self._bias.of_keys(token_map.sequences, token_map.owners[:, -1:].expand_as(keys), keys)
        later = torch.where(queries.unsqueeze(2) > keys.unsqueeze(1), bias.unsqueeze(1), 0.0)
        return activation + later.unsqueeze(1).to(activation)


def to_lens_hooks(
    hooks: Sequence[Hook], points: HookPoints, current_pass: CurrentPass, contrast: bool | None = None
) -> tuple[list[tuple[str, Callable[..., Any]]], list[KeyBias]]:
    """TransformerLens's (name, function) pairs for any mix of interventions and plain hooks, and the biases."""
    pairs, biases = list[tuple[str, Callable[..., Any]]](), []
    for hook in [hooks] if isinstance(hooks, Intervention | AttentionBias) else hooks:
        if isinstance(hook, AttentionBias):
            biases.append(KeyBias(hook, Targets(hook.at, str(hook), contrast)))
        elif isinstance(hook, Intervention):
            targets = Targets(hook.at, str(hook), contrast)
            pairs += [(site, EditHook(site, current_pass, hook, targets)) for site in points.select(hook.site)]
        elif not (isinstance(hook, tuple | list) and len(hook) == 2 and callable(hook[1])):
            raise ParascopeError(f"{hook!r} is not a hook. Pass an intervention or a (name, function) pair.")
        elif isinstance(hook[0], str):
            pairs += [(name, hook[1]) for name in points.select(hook[0])]
        else:
            names = {point: name for name, point in points.by_name.items() if hook[0](name)}
            pairs += [(name, hook[1]) for name in names.values()]
    return pairs, biases


@contextmanager
def attached(model: Any, point: Any, site: str, function: Callable[..., Any], is_custom: bool) -> Iterator[int]:
    """Keep one hook on a hook point, and yield torch's number for it. Only that hook comes off again."""
    is_first = isinstance(function, ScoreBiasHook)  # as a bias in the mask is, for whatever reads the scores
    with ExitStack() as stack:
        if site.endswith("hook_resid_mid") and not isinstance(function, PositionedHook):
            stack.enter_context(point.register_forward_hook(lambda _, __, out: out.clone()))  # it may keep the tensor
        try:
            if is_custom or is_first:  # the model does not know a custom name
                point.add_hook(function, prepend=is_first)
            else:
                model.add_hook(point.name, function)
        except (AssertionError, ValueError) as error:
            raise ParascopeError(f"{site} is switched off in TransformerLens: {error}") from error
        handle = point.fwd_hooks[0 if is_first else -1]
        if site.endswith("hook_resid_mid"):
            stack.enter_context(point.register_forward_hook(_write_back))
        try:
            yield handle.hook.id
        finally:
            handle.hook.remove()
            point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


def _write_back(point: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    # A bridge's resid_mid is the input of a norm. Only a write in place also reaches the skip connection.
    return inputs[0] if output is inputs[0] else inputs[0].copy_(output)
