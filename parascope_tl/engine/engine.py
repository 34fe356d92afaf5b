"""One model's engine: it holds the hooks that are on the model, and starts each call on its route."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from .. import private
from ..errors import ParascopeError
from ..hooks.attaching import EditHook, KeyBias, PositionedHook, ScoreBiasHook, attached, to_lens_hooks
from ..hooks.hook_points import SUBLAYER_OUTPUTS, HookPoints
from ..hooks.interventions import Hook
from ..hooks.positions import Sequences, TokenMap
from .backends import AdapterBackend, Backend, backend_of
from .changes import Settings, Snapshot, foreign_hooks, settings_of
from .checks import ModelChecks
from .executor import ClearPadding, Executor, RunningPass
from .kernels import PackedWeights, attention_for_changing_shapes, fast_kernels
from .route import Fast, Route, Situation, Speedup
from .static_steps import KeptSteps
from .unbridged import through

_ENGINES: "WeakValueDictionary[int, Engine]" = WeakValueDictionary()
# Seconds for which a thread waits on another that holds hooks on the model and makes no call.
_PATIENCE = 10.0


@dataclass(frozen=True)
class Call:
    """What is asked of the engine. Without sequences, it can only say which route it would take."""

    sequences: Sequences | None
    hooks: Sequence[Hook] = ()
    fast: Fast = True
    contrast_hooks: Sequence[Hook] = ()
    batch_size: int | None = None
    samples: int = 1
    generates: bool = False
    gradients: bool = False


def engine_of(model: Any) -> "Engine":
    """Scopes on one model share its engine, so that each knows of the other's hooks."""
    engine = _ENGINES.get(id(model)) or Engine(backend_of(model))
    return _ENGINES.setdefault(id(model), engine)


class Engine:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.model = backend, backend.model
        self.points = HookPoints(self.model.hook_dict, self.model.cfg.n_layers)
        self.checks = ModelChecks(backend, self.points)
        self.kept_steps = KeptSteps(backend.root)
        self._packed_weights = PackedWeights()
        self._running_pass = RunningPass()
        self.current_pass = self._running_pass.ours
        self._positioned: dict[PositionedHook, int] = {}
        """Our hooks that are on the model, with torch's number for each."""
        self._biases: list[KeyBias] = []
        self._custom_points: dict[str, nn.Module] = {}
        self._modules: list[nn.Module] = []
        self._snapshot: Snapshot | None = None
        self._first_settings: Settings = {}
        self._changed_setting: str | None = None
        self._foreign_code: str | None = None
        self._lock, self._calls_begun, self._calls_ended = threading.RLock(), 0, 0
        self._refresh()

    @property
    def device(self) -> torch.device:
        return next((w.device for w in self.backend.root.parameters() if not w.is_meta), torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        return self.backend.embedding().dtype

    def active_hooks(self) -> list[Any]:
        """The interventions and biases that are on the model, then a function for each change that is not data."""
        with self._turn():
            self._refresh()
            edits = dict.fromkeys(hook.intervention for hook in self._positioned if isinstance(hook, EditHook))
            others = [hook for _, hook in foreign_hooks(self._modules, set(self._positioned.values()))]
            if self._changed_setting or self._foreign_code or private.missing(self.backend.root):
                others.append(self.backend.forward)
            return [*edits, *(bias.source for bias in self._biases), *others]

    @contextmanager
    def hooked(self, hooks: Sequence[Hook], describe: Callable[[list[list[int]]], Sequences]) -> Iterator[None]:
        """Keep hooks on the model, for our passes and for the user's own calls, whose tokens `describe` is given."""
        with self._turn(), ExitStack() as stack:
            self._refresh()
            if (biases := self._attach(stack, hooks)) and not isinstance(self.backend, AdapterBackend):
                self._bias_scores(stack, biases, in_our_passes=False)
            for handle in self.backend.watch_calls(partial(self._note_direct_call, describe)):
                stack.enter_context(handle)
            stack.callback(self._running_pass.forget_direct_call)
            yield

    @contextmanager
    def custom_point(self, name: str, after: nn.Module) -> Iterator[None]:
        if name in self.points.by_name:
            raise ParascopeError(f"There is already a hook point called {name!r}. Choose another name.")
        if after not in {*self.model.modules(), *self.backend.root.modules()}:
            raise ParascopeError(
                f"This {type(after).__name__} is not a module of the model. Take one from scope.model."
            )
        point = HookPoint()
        point.name = name
        with self._turn(), ExitStack() as stack, after.register_forward_hook(lambda _, __, out: through(point, out)):
            self._custom_points[name] = point
            stack.callback(self._name_points)
            stack.callback(self._custom_points.pop, name)
            self._name_points()
            yield

    def route(self, call: Call) -> Route:
        with self._turn(), ExitStack() as stack:
            return self._begin(stack, call, ())[1]

    @contextmanager
    def running(self, call: Call, helpers: Sequence[PositionedHook] = ()) -> Iterator[Executor]:
        """Yield what runs the call's passes. Its hooks, then the engine's `helpers`, are on the model meanwhile."""
        assert call.sequences is not None
        with self._turn(), ExitStack() as stack:
            self._calls_begun += 1
            stack.callback(self._count_ended_call)
            stack.enter_context(torch.set_grad_enabled(call.gradients))
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(attention_for_changing_shapes())
            situation, route = self._begin(stack, call, helpers)
            route.require_possible(len(call.sequences) * call.samples, call.batch_size)
            if self._biases and not route.bias_in_mask:
                self._bias_scores(stack, self._biases, in_our_passes=True)
            unbridged: Any = self.checks.unbridged if route.uses(Speedup.UNBRIDGED) else None
            if unbridged:
                points = {*situation.positioned.values(), *situation.plain_hooks}
                stack.enter_context(unbridged.relaying(filter(self.checks.relays, points)))
                packed = self._packed_weights if call.generates and call.fast == "max" else None
                stack.enter_context(fast_kernels(unbridged.model, packed, call.gradients))
            yield Executor(
                self.backend, unbridged and unbridged.model, route, situation, self._running_pass, self.device
            )

    def _begin(self, stack: ExitStack, call: Call, helpers: Sequence[PositionedHook]) -> tuple[Situation, Route]:
        self._refresh()
        for hook, number in self._positioned.items():
            if all(handle.hook.id != number for handle in self.points[hook.site].fwd_hooks):
                raise ParascopeError(
                    f"The edit at {hook.site} was taken off inside scope.hooks, as model.reset_hooks() does. "
                    "Enter the block again."
                )
        if self.dtype == torch.float16:
            for site in self.points.select("hook_resid_post"):
                self._add(stack, site, ClearPadding(site, self._running_pass.ours))
        self._attach(stack, call.hooks, contrast=False)
        self._attach(stack, call.contrast_hooks, contrast=True)
        for helper in helpers:
            self._add(stack, helper.site, helper)
        modules, ours = [*self._modules, *self._custom_points.values()], set(self._positioned.values())
        hooked = foreign_hooks(modules, ours, backward=call.gradients)
        is_training = any(module.training for module in self._modules if type(module) is not HookPoint)
        situation = Situation(
            fast=call.fast,
            device_type=self.device.type,
            missing_name=private.missing(self.backend.root),
            changed_setting=self._changed_setting,
            foreign_code=self._foreign_code,
            has_dropout=is_training and not isinstance(self.backend, AdapterBackend),
            plain_hooks={module: getattr(module, "name", None) or type(module).__name__ for module, _ in hooked},
            positioned={h: self.points[h.site] for h in self._positioned if not isinstance(h, ScoreBiasHook)},
            biases=list(self._biases),
            sequences=call.sequences,
        )
        return situation, Route(situation, self.checks)

    def _attach(self, stack: ExitStack, hooks: Sequence[Hook], contrast: bool | None = None) -> list[KeyBias]:
        """With `contrast` set, the hooks are one call's. Otherwise they also act on the user's own calls."""
        current = self._running_pass.any if contrast is None else self._running_pass.ours
        pairs, biases = to_lens_hooks(hooks, self.points, current, contrast)
        for site, function in pairs:
            self._add(stack, site, function)
        biases = biases if biases and self.checks.has_attention else []
        for bias in biases:
            self._biases.append(bias)
            stack.callback(self._biases.remove, bias)
        return biases

    def _bias_scores(self, stack: ExitStack, biases: Sequence[KeyBias], in_our_passes: bool) -> None:
        current = self._running_pass.ours if in_our_passes else self._running_pass.direct
        if not self.checks.score_sites:
            raise ParascopeError("This model's attention scores cannot be changed here. Leave out the AttentionBias.")
        for bias in biases:
            for site in self.checks.score_sites:
                self._add(stack, site, ScoreBiasHook(site, current, bias))

    def _add(self, stack: ExitStack, site: str, function: Callable[..., Any]) -> None:
        if isinstance(function, PositionedHook) and site.endswith(SUBLAYER_OUTPUTS):
            self.checks.require_additive_sublayers()
        is_custom = site in self._custom_points
        number = stack.enter_context(attached(self.model, self.points[site], site, function, is_custom))
        if isinstance(function, PositionedHook):
            self._positioned[function] = number
            stack.callback(self._positioned.pop, function)

    def _refresh(self) -> None:
        """Forget what was found out about the model whenever one of its modules, tensors or settings has changed."""
        if private.missing(self.backend.root):
            return
        config, self._modules = self.backend.config, private.walk([self.model, self.backend.root])
        configs = [self.model.cfg, *([config, config.get_text_config()] if config else [])]
        snapshot = Snapshot(self._modules, configs)
        if self._snapshot is not None and snapshot == self._snapshot:
            return
        self._name_points()
        self.kept_steps.clear()
        self.checks, self._snapshot = ModelChecks(self.backend, self.points), snapshot
        self._foreign_code, settings = snapshot.foreign_code(), settings_of([self.model, self.backend.root], configs)
        if not self._first_settings or isinstance(self.backend, AdapterBackend):  # which has no bridge to differ from
            self._first_settings = settings
        changed = (
            name for (owner, name), first in self._first_settings.items() if settings.get((owner, name), first) != first
        )
        self._changed_setting = next(changed, None)

    def _count_ended_call(self) -> None:
        self._calls_ended += 1

    def _name_points(self) -> None:
        self.points.rename({**self.model.hook_dict, **self._custom_points})

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Hooks sit on the model itself, so threads take turns."""
        calls = self._calls_ended
        while not self._lock.acquire(timeout=_PATIENCE):
            if self._calls_begun == self._calls_ended == calls:
                raise ParascopeError(
                    "Another thread keeps hooks on this model with scope.hooks. Pass hooks= to each call instead."
                )
            calls = self._calls_ended
        try:
            yield
        finally:
            self._lock.release()

    def _note_direct_call(
        self, describe: Callable[[list[list[int]]], Sequences], tokens: Tensor, mask: Tensor | None, cached: int | None
    ) -> None:
        if self._running_pass.ours():
            return
        if cached is None:
            self._running_pass.forget_direct_call()
            return
        ids = tokens.cpu() if tokens.ndim == 2 else torch.zeros(tokens.shape[:2], dtype=torch.long)
        real = self._real_tokens(ids, cached) if mask is None or mask.ndim != 2 else mask.bool().cpu()
        rows = [row[kept[-len(row) :]].tolist() for row, kept in zip(ids, real, strict=True)]
        before = self._running_pass.last_prompts(len(rows)) if cached else None
        counts = real[:, : -ids.shape[1]].sum(dim=1).tolist()
        earlier = before.tokens if before else [[0] * count for count in counts]
        sequences = describe([[*old[:count], *new] for old, count, new in zip(earlier, counts, rows, strict=True)])
        sequences = replace(sequences, prompt_lengths=before.prompt_lengths) if before else sequences
        token_map = TokenMap.of_mask(
            sequences, torch.arange(len(rows)), real, ids.shape[1], sequences.tokens.__getitem__
        )
        self._running_pass.note_direct_call(token_map)

    def _real_tokens(self, tokens: Tensor, cached: int) -> Bool[Tensor, "batch key"]:
        """TransformerLens pads on the right and passes no mask, so only the pad token shows it."""
        real = torch.ones(len(tokens), cached + tokens.shape[1], dtype=torch.bool)
        pad = getattr(self.model.tokenizer, "pad_token_id", None)
        if cached or pad is None or (tokens[:, -1] == pad).all():
            return real
        real[:, 1:] = (tokens[:, 1:] != pad).flip(1).cummax(dim=1).values.flip(1)
        return real
