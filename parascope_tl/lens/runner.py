"""Forward passes under hooks, each by the quickest route that still fires every hook."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from ..errors import ParascopeError
from . import wiring
from .cpu_linear import fast_linears
from .hook_points import SUBLAYER_OUTPUTS, HookPoints
from .hooks import EditHook, Hook, PositionedHook, attached, to_lens_hooks
from .interventions import Intervention
from .kv_cache import KVCache
from .model_classes import Logits, Mask, ModelClass, Tokens
from .positions import Frame
from .twin import Twin

# Modules of these packages put hooks of their own on a bridge, which a twin does not need.
_HOUSEKEEPING = ("transformers.", "transformer_lens.model_bridge.", "parascope_tl.")


class Runner:
    def __init__(self, backend: ModelClass) -> None:
        self.backend = backend
        self.model = backend.model
        self.points = HookPoints(self.model.hook_dict, self.model.cfg.n_layers)
        self._positioned: list[PositionedHook] = []
        self._frame: Frame | None = None
        self._in_own_pass = False
        self._parts: list[Any] = []
        self._twin: Twin | None = None
        self._sublayers_checked = False

    @property
    def device(self) -> torch.device:
        return next(self.backend.root.parameters()).device

    def current_frame(self) -> Frame:
        assert self._frame is not None, "a positioned hook fired outside a forward pass of the whole model"
        return self._frame

    @contextmanager
    def hooked(self, hooks: Sequence[Hook]) -> Iterator[None]:
        """Keep hooks on the model, for our passes and for the user's own calls."""
        pairs = to_lens_hooks(hooks, self.points, self.current_frame)
        with ExitStack() as stack:
            for site, function in pairs:
                if isinstance(function, PositionedHook):
                    self._check_sublayers(site)
                    self._positioned.append(function)
                    stack.callback(self._positioned.remove, function)
                stack.enter_context(attached(self.model, self.points[site], site, function))
            for handle in self.backend.watch_calls(self._note_direct_call):
                stack.enter_context(handle)
            yield

    @contextmanager
    def session(
        self, hooks: Sequence[Hook] = (), readers: Sequence[PositionedHook] = (), *, long: bool = False
    ) -> Iterator["Session"]:
        """Passes without gradients. `long` says that there will be enough to repay some preparation."""
        twin = self._current_twin()
        hooks = [hooks] if isinstance(hooks, Intervention) else hooks
        with ExitStack() as stack:
            stack.enter_context(self.hooked([*hooks, *((reader.site, reader) for reader in readers)]))  # type: ignore[misc]
            stack.enter_context(torch.no_grad())
            session = Session(self, twin)
            if session.twin:
                stack.enter_context(session.twin.relaying(session.hooked_points))
                stack.enter_context(fast_linears(session.twin.model, repack=long))
            elif self.backend.is_plain:
                stack.enter_context(fast_linears(self.backend.root, repack=long))
            yield session

    def _note_direct_call(self, tokens: Tensor, mask: Tensor | None, cached: int) -> None:
        if self._in_own_pass:
            return
        real = self._real_tokens(tokens.cpu(), cached) if mask is None or mask.ndim != 2 else mask.bool().cpu()
        rows, new = torch.arange(len(real)), tokens.shape[1]
        if cached and self._frame is not None and len(self._frame.lengths) == len(rows):
            self._frame = Frame.of(real, new, rows, self._frame.lengths)
        else:
            self._frame = Frame.of(real, new, rows, real.sum(dim=1))

    def _real_tokens(self, tokens: Tensor, cached: int) -> Bool[Tensor, "batch key"]:
        """TransformerLens pads on the right and passes no mask, so only the pad token shows it."""
        real = torch.ones(len(tokens), cached + tokens.shape[1], dtype=torch.bool)
        pad = getattr(self.model.tokenizer, "pad_token_id", None)
        if cached or tokens.ndim != 2 or pad is None or (tokens[:, -1] == pad).all():
            return real
        real[:, 1:] = (tokens[:, 1:] != pad).flip(1).cummax(dim=1).values.flip(1)
        return real

    def _current_twin(self) -> Twin | None:
        """The twin, made anew whenever a module, tensor or forward method of the model has been swapped."""
        root = self.backend.root
        parts = [
            part
            for module in root.modules()
            for part in (
                module,
                vars(module).get("forward"),
                *module._parameters.values(),
                *module._buffers.values(),
            )
        ]
        if len(parts) != len(self._parts) or any(a is not b for a, b in zip(parts, self._parts, strict=True)):
            self.points.by_name = self.model.hook_dict
            self._twin = wiring.faithful_twin(self.backend, self.points)
            self._parts, self._sublayers_checked = parts, False
        return self._twin

    def _check_sublayers(self, site: str) -> None:
        if site.endswith(SUBLAYER_OUTPUTS) and not self._sublayers_checked:
            wiring.require_additive_sublayers(self.backend, self.points)
            self._sublayers_checked = True


class Session:
    """A run of passes during which the hooks stay the same."""

    def __init__(self, runner: Runner, twin: Twin | None) -> None:
        self._runner = runner
        self._positioned = list(runner._positioned)
        points = runner.points
        self.hooked_points = {point for point in points.by_name.values() if point._forward_hooks}
        ours = [points[hook.site] for hook in self._positioned]
        foreign = [
            module
            for module in {*runner.model.modules(), *runner.backend.root.modules()}
            if (module._forward_hooks or module._forward_pre_hooks) and _count_hooks(module) > ours.count(module)
        ]
        self.lockstep = bool(foreign)
        """A plain hook is on, so rows must keep their order and number."""
        self.has_edits = any(isinstance(hook, EditHook) for hook in self._positioned)
        self.twin = twin if twin and all(map(twin.reaches, foreign)) else None
        self._beyond_twin = [
            hook for hook in self._positioned if not (self.twin and self.twin.reaches(points[hook.site]))
        ]
        self._keep = 0 if any("unembed" in hook.site for hook in self._positioned) else 1
        self._device = runner.device

    def check_positions(self, frame: Frame) -> None:
        """Raise now for a position that a later pass would refuse."""
        for hook in self._positioned:
            hook.hits(frame)

    def run(self, tokens: Tokens, mask: Mask, frame: Frame, cache: KVCache | None = None) -> Logits:
        """Logits of at least the last token, which the caller may overwrite."""
        runner = self._runner
        due = [hook for hook in self._beyond_twin if hook.hits(frame)]
        forward = self.twin.forward if self.twin and not due else runner.backend.forward
        before = runner._frame
        runner._frame, runner._in_own_pass = frame, True
        try:
            logits = forward(tokens.to(self._device), mask.to(self._device), cache, self._keep)
        finally:
            runner._frame, runner._in_own_pass = before, False
        for hook in due:
            if not hook.fired:
                raise ParascopeError(f"{hook.site} exists but never fires in this model. Choose another site.")
        return logits.clone() if self.lockstep else logits  # a plain hook may have kept the tensor


def _count_hooks(module: nn.Module) -> int:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return sum(not str(getattr(hook, "__module__", "")).startswith(_HOUSEKEEPING) for hook in hooks)
