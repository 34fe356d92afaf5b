"""A run of forward passes during which the hooks stay the same."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from ..errors import ParascopeError
from ..hardware import is_out_of_memory
from ..hooks.attaching import EditHook, PositionedHook
from ..hooks.positions import NOWHERE, Frame
from . import packing as layouts
from .backends import Logits, Mask, Tokens
from .kv_cache import KVCache
from .masks import tree_logits
from .packing import Layout, Places, Sharing

if TYPE_CHECKING:
    from .engine import Runner

# Modules of these packages put hooks of their own on a bridge, which a twin does not need.
_HOUSEKEEPING = ("transformers.", "transformer_lens.model_bridge.", "parascope_tl.")
_NEVER = 2**31


class Session:
    def __init__(self, runner: "Runner", positioned: Sequence[PositionedHook]) -> None:
        self.runner, self.device = runner, runner.device
        self._positioned = list(positioned)
        self._edits = [hook for hook in positioned if isinstance(hook, EditHook)]
        points, twin = runner.points, runner.twin
        self.hooked_points = {point for point in points.by_name.values() if point._forward_hooks}
        ours = [points[hook.site] for hook in positioned]
        foreign = [
            module
            for module in (*runner.modules, *runner.own_points.values())
            if (module._forward_hooks or module._forward_pre_hooks) and _count_hooks(module) > ours.count(module)
        ]
        self.lockstep = bool(foreign)
        """A plain hook is on, so rows must keep their order and number."""
        self.twin = twin if twin and all(map(twin.reaches, foreign)) else None
        self.plain: Any = self.twin.model if self.twin else runner.backend.root if runner.backend.is_plain else None
        """The unbridged model, if passes can run on one."""
        self._beyond_plain = [
            hook for hook in positioned if not (self.twin.reaches(points[hook.site]) if self.twin else self.plain)
        ]
        self.is_free = bool(self.plain and runner.takes_own_masks and not self.lockstep and not self._beyond_plain)
        """Whether a pass may have any shape, because every hook is ours and on the residual stream."""
        self._keeps_all_logits = any("unembed" in hook.site for hook in positioned)

    @property
    def has_edits(self) -> bool:
        return bool(self._edits)

    def edit_span(self, lengths: Int[Tensor, " row"], room: int) -> tuple[Int[Tensor, " row"], Int[Tensor, " row"]]:
        """The first and the last position that is edited in each row. Raises for one that is out of range."""
        first, last = torch.full_like(lengths, _NEVER), torch.full_like(lengths, -1)
        for hook in self._edits:
            targets = hook.targets(lengths, room)
            if targets is None:
                return torch.zeros_like(lengths), torch.full_like(lengths, _NEVER)
            first = first.minimum(targets.masked_fill(targets == NOWHERE, _NEVER).amin(dim=1))
            last = last.maximum(targets.amax(dim=1))
        return first, last

    def arrange(
        self,
        sequences: Sequence[Sequence[int]],
        first_edits: Int[Tensor, " sequence"],
        alike: Sequence[int] | None = None,
        most_rows: int | None = None,
    ) -> Iterator[Layout]:
        """The quickest passes over the sequences that the hooks allow."""
        if self.lockstep:
            return layouts.in_order(sequences, most_rows)
        sharing = Sharing(first_edits.tolist(), alike or range(len(sequences)), self.runner.model.cfg.d_model)
        return layouts.arrange(sequences, self.device, sharing if self.is_free else None, most_rows)

    def within_memory(self, layout: Layout, run: Callable[[Layout], None]) -> None:
        """Call `run` on the layout or, if memory runs out, on its halves. A failed call must have kept nothing."""
        rows, width = layout.tokens.shape
        try:
            return run(layout)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        if self.lockstep or rows == 1:
            advice = "Lower batch_size" if rows > 1 else "Shorten the input"
            raise ParascopeError(f"Out of memory in a pass of {rows} x {width:,} tokens. {advice}.")
        for half in layout.halves():
            self.within_memory(half, run)

    def logits_at(
        self, layout: Layout, frame: Frame, places: Places, cache: KVCache | None = None
    ) -> Float[Tensor, "place vocab"]:
        """Run a layout. Where the model allows, logits are computed at `places` alone."""
        batch, column = (index.to(self.device) for index in places)
        if self.lockstep or not self._runs_plain(frame):
            width = layout.tokens.shape[1]
            logits = self.run(layout.tokens, layout.mask, frame, cache, width - int(places[1].min()))
            return logits[batch.to(logits.device), (column - width).to(logits.device)]
        with self.plain.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][batch, column]):
            if not layout.branches:
                return self.run(layout.tokens, layout.mask, frame, cache, 0)
            with self.passing(frame):
                return tree_logits(self.plain, layout.tokens.to(self.device), frame.positions.to(self.device), cache)

    def run(self, tokens: Tokens, mask: Mask, frame: Frame, cache: KVCache | None = None, keep: int = 1) -> Logits:
        """Logits of at least the last `keep` tokens, which the caller may overwrite."""
        forward = self.twin.forward if self.twin and self._runs_plain(frame) else self.runner.backend.forward
        with self.passing(frame):
            logits = forward(tokens.to(self.device), mask.to(self.device), cache, 0 if self._keeps_all_logits else keep)
        for hook in self._beyond_plain:
            if not hook.fired and hook.hits(frame):
                raise ParascopeError(f"{hook.site} exists but never fires in this model. Choose another site.")
        return logits.clone() if self.lockstep else logits  # a plain hook may have kept the tensor

    @contextmanager
    def passing(self, frame: Frame) -> Iterator[None]:
        """Tell the hooks what the pass inside holds."""
        runner, before = self.runner, self.runner.frame
        runner.frame, runner.in_own_pass = frame, True
        try:
            yield
        finally:
            runner.frame, runner.in_own_pass = before, False

    def _runs_plain(self, frame: Frame) -> bool:
        return bool(self.plain) and not any(hook.hits(frame) for hook in self._beyond_plain)


def _count_hooks(module: nn.Module) -> int:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return sum(not str(getattr(hook, "__module__", "")).startswith(_HOUSEKEEPING) for hook in hooks)
