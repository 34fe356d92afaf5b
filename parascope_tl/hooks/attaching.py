"""Turning interventions into TransformerLens hooks, and putting those on a model and off again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from ..errors import ParascopeError
from . import positions
from .hook_points import HookPoints
from .interventions import Intervention
from .positions import NO_HITS, Frame, Hits

PlainHook = tuple[str | Callable[[str], bool], Callable[..., Any]]
Hook = Intervention | PlainHook


class PositionedHook(ABC):
    """A hook of ours. It knows which tokens it wants, so batches may be regrouped around it."""

    def __init__(self, site: str, current_frame: Callable[[], Frame]) -> None:
        self.site = site
        self.current_frame = current_frame
        self.fired = False

    @abstractmethod
    def hits(self, frame: Frame) -> Hits: ...

    @abstractmethod
    def __call__(self, activation: Tensor, hook: Any) -> Tensor | None: ...

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.site})"


class EditHook(PositionedHook):
    def __init__(self, intervention: Intervention, current_frame: Callable[[], Frame]) -> None:
        super().__init__(intervention.site, current_frame)
        self.intervention = intervention
        self._lengths: Tensor | None = None
        self._targets: Int[Tensor, "row position"] | None = None
        self._latest = 0

    def targets(self, lengths: Int[Tensor, " row"], room: int) -> Int[Tensor, "row position"] | None:
        """None stands for every token."""
        at = self.intervention.at
        if at is not None and lengths is not self._lengths:
            self._targets = positions.resolve_ragged(at, lengths, room, str(self.intervention))
            self._lengths, self._latest = lengths, int(self._targets.max())
        return self._targets

    def hits(self, frame: Frame) -> Hits:
        targets = self.targets(frame.lengths, frame.room)
        is_past = targets is not None and self._latest < frame.earliest  # as in most steps of a generation
        return NO_HITS if is_past else Hits.find(frame, targets)

    def __call__(self, activation: Tensor, hook: Any) -> Tensor | None:
        self.fired = True
        frame = self.current_frame()
        hits = self.hits(frame)
        if not hits:
            return None
        edited = activation.clone()
        view = positions.token_major(edited, frame, self.site, hook)
        current = positions.read(view, hits, frame, self.site)
        new = self.intervention.edit(current, self._values(current, hits, len(frame.lengths)))
        positions.write(view, hits, frame, self.site, new)
        return edited

    def _values(self, current: Shaped[Tensor, "hit ..."], hits: Hits, rows: int) -> Shaped[Tensor, "hit ..."]:
        value = self.intervention.value
        if value is None:
            return torch.zeros_like(current)
        own = tuple(current.shape[1:])
        slots = 1 if self._targets is None else self._targets.shape[1]
        leading = tuple(value.shape[: max(value.ndim - len(own), 0)])
        if len(leading) == 1:  # which axis that is follows from `at`, never from sizes that happen to match
            leading = (1, *leading) if slots > 1 else (*leading, 1)
        leading = leading or (1, 1)
        if value.shape[-len(own) :] != own or leading not in {(1, 1), (1, slots), (rows, 1), (rows, slots)}:
            shapes = [own, (slots if slots > 1 else rows, *own), (rows, slots, *own)]
            raise ParascopeError(
                f"{self.intervention}: the value has the shape {tuple(value.shape)}. For {rows} rows and "
                f"{slots} positions, use one of the shapes {shapes}."
            )
        return value.reshape(*leading, *own).expand(rows, slots, *own)[hits.row, hits.slot].to(current)


def to_lens_hooks(
    hooks: Sequence[Hook], points: HookPoints, current_frame: Callable[[], Frame]
) -> list[tuple[str, Callable[..., Any]]]:
    """TransformerLens's (name, function) pairs for any mix of interventions and plain hooks."""
    pairs: list[tuple[str, Callable[..., Any]]] = []
    for hook in hooks:
        if isinstance(hook, Intervention):
            pairs.append((hook.site, EditHook(hook, current_frame)))
        elif not (isinstance(hook, tuple | list) and len(hook) == 2 and callable(hook[1])):
            raise ParascopeError(f"{hook!r} is not a hook. Pass an intervention or a (name, function) pair.")
        elif isinstance(hook[0], str):
            pairs += [(name, hook[1]) for name in points.select(hook[0])]
        else:
            names = {point: name for name, point in points.by_name.items() if hook[0](name)}
            pairs += [(name, hook[1]) for name in names.values()]
    return pairs


@contextmanager
def attached(model: Any, point: Any, site: str, function: Callable[..., Any], is_ours: bool) -> Iterator[None]:
    """Keep one hook on a hook point. Only that hook comes off again, whatever else was added meanwhile."""
    try:
        if is_ours:  # the model does not know its name
            point.add_hook(function)
        else:
            model.add_hook(point.name, function)
    except (AssertionError, ValueError) as error:
        raise ParascopeError(f"{site} is switched off in TransformerLens: {error}") from error
    handle = point.fwd_hooks[-1]
    write_back = point.register_forward_hook(_write_back) if site.endswith("hook_resid_mid") else None
    try:
        yield
    finally:
        handle.hook.remove()
        point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]
        if write_back:
            write_back.remove()


def _write_back(point: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    # A bridge's resid_mid is the input of a norm. Only a write in place also reaches the skip connection.
    return inputs[0] if output is inputs[0] else inputs[0].copy_(output)
