"""Forward passes under hooks, each by the quickest route that still fires every hook."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from ..errors import ParascopeError
from ..hooks.attaching import Hook, PositionedHook, attached, to_lens_hooks
from ..hooks.hook_points import SUBLAYER_OUTPUTS, HookPoints
from ..hooks.interventions import Intervention
from ..hooks.positions import Frame
from . import checks as wiring
from .backends import ModelClass
from .executor import Session
from .kernels import attention_for_changing_shapes, fast_kernels
from .static_steps import FixedSteps
from .unbridged import Twin, through


class Runner:
    def __init__(self, backend: ModelClass) -> None:
        self.backend = backend
        self.model = backend.model
        self.points = HookPoints(self.model.hook_dict, self.model.cfg.n_layers)
        self._positioned: list[PositionedHook] = []
        self.frame: Frame | None = None
        self.in_own_pass = False
        self.own_points: dict[str, nn.Module] = {}
        self._parts: list[Any] = []
        self.modules: list[nn.Module] = []
        self.twin: Twin | None = None
        self.takes_own_masks = self.can_be_graphed = False
        self._kept_steps: FixedSteps | None = None
        self._kept_addresses: list[int] = []
        self._sublayers_checked = False

    @property
    def device(self) -> torch.device:
        return next(self.backend.root.parameters()).device

    def current_frame(self) -> Frame:
        assert self.frame is not None, "a positioned hook fired outside a forward pass of the whole model"
        return self.frame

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
                stack.enter_context(attached(self.model, self.points[site], site, function, site in self.own_points))
            for handle in self.backend.watch_calls(self._note_direct_call):
                stack.enter_context(handle)
            yield

    @contextmanager
    def own_point(self, name: str, after: nn.Module) -> Iterator[None]:
        if name in self.points.by_name:
            raise ParascopeError(f"There is already a hook point called {name!r}. Choose another name.")
        if after not in _walk([self.model, self.backend.root]):
            raise ParascopeError(
                f"This {type(after).__name__} is not a module of the model. Take one from scope.model."
            )
        point = HookPoint()
        point.name = name

        def relay(module: nn.Module, args: tuple, output: Any) -> Any:
            return through(point, output)

        with ExitStack() as stack, after.register_forward_hook(relay):
            self.own_points[name] = point
            stack.callback(self._name_points)
            stack.callback(self.own_points.pop, name)
            self._name_points()
            yield

    def _name_points(self) -> None:
        self.points.by_name = {**self.model.hook_dict, **self.own_points}

    @contextmanager
    def session(
        self,
        hooks: Sequence[Hook] = (),
        readers: Sequence[PositionedHook] = (),
        *,
        long: bool = False,
        gradients: bool = False,
    ) -> Iterator[Session]:
        """`long` says that there will be enough passes to repay some preparation."""
        self.refresh()
        hooks = [hooks] if isinstance(hooks, Intervention) else hooks
        with ExitStack() as stack:
            stack.enter_context(self.hooked([*hooks, *((reader.site, reader) for reader in readers)]))  # type: ignore[misc]
            stack.enter_context(torch.set_grad_enabled(gradients))
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(attention_for_changing_shapes())
            session = Session(self, self._positioned)
            if session.twin:
                stack.enter_context(session.twin.relaying(session.hooked_points))
            if session.plain and not gradients:
                stack.enter_context(fast_kernels(session.plain, may_copy=long))
            yield session

    def keep_steps(self, steps: FixedSteps | None) -> None:
        """Hold these graphs in place of any earlier ones."""
        if self._kept_steps:
            self._kept_steps.cache.release()
        self._kept_steps, self._kept_addresses = steps, self._addresses() if steps else []

    def take_steps(self, purpose: tuple) -> FixedSteps | None:
        """The kept graphs if they serve. A graph reads the weights by address, which `.data =` can change."""
        kept = self._kept_steps
        if kept and kept.purpose == purpose and self._kept_addresses == self._addresses():
            self._kept_steps = None
            return kept
        self.keep_steps(None)
        return None

    def _addresses(self) -> list[int]:
        return [part.data_ptr() for part in self._parts if isinstance(part, Tensor)]

    def _note_direct_call(self, tokens: Tensor, mask: Tensor | None, cached: int) -> None:
        if self.in_own_pass:
            return
        real = self._real_tokens(tokens.cpu(), cached) if mask is None or mask.ndim != 2 else mask.bool().cpu()
        rows, new = torch.arange(len(real)), tokens.shape[1]
        if cached and self.frame is not None and len(self.frame.lengths) == len(rows):
            self.frame = Frame.of(real, new, rows, self.frame.lengths)
        else:
            self.frame = Frame.of(real, new, rows, real.sum(dim=1))

    def _real_tokens(self, tokens: Tensor, cached: int) -> Bool[Tensor, "batch key"]:
        """TransformerLens pads on the right and passes no mask, so only the pad token shows it."""
        real = torch.ones(len(tokens), cached + tokens.shape[1], dtype=torch.bool)
        pad = getattr(self.model.tokenizer, "pad_token_id", None)
        if cached or tokens.ndim != 2 or pad is None or (tokens[:, -1] == pad).all():
            return real
        real[:, 1:] = (tokens[:, 1:] != pad).flip(1).cummax(dim=1).values.flip(1)
        return real

    def refresh(self) -> None:
        """Make and check the twin anew whenever a module, tensor or forward method of the model has been swapped."""
        self.modules = _walk([self.model, self.backend.root])
        parts = [
            part
            for module in self.modules
            for part in (module, vars(module).get("forward"), *module._parameters.values(), *module._buffers.values())
        ]
        if len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts)):
            return
        self.keep_steps(None)
        self._name_points()
        self.twin = wiring.faithful_twin(self.backend, self.points)
        plain = self.twin.model if self.twin else self.backend.root if self.backend.is_plain else None
        self.takes_own_masks = plain is not None and wiring.takes_own_masks(self.backend, plain)
        self._parts, self._sublayers_checked, self.can_be_graphed = parts, False, True

    def _check_sublayers(self, site: str) -> None:
        if site.endswith(SUBLAYER_OUTPUTS) and not self._sublayers_checked:
            wiring.require_additive_sublayers(self.backend, self.points)
            self._sublayers_checked = True


def _walk(roots: list[nn.Module]) -> list[nn.Module]:
    """As `modules()`, several times quicker, because it makes no names."""
    found, seen = list(dict.fromkeys(roots)), set(roots)
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found
