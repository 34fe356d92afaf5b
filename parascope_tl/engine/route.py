"""Choosing how a call is run: which speed-ups it may use, and why it may not use the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Literal

from torch import nn

from ..errors import ParascopeError
from ..hooks.attaching import EditHook, KeyBias, PositionedHook
from ..hooks.hook_points import layer_of
from ..hooks.positions import Sequences
from .checks import CacheKind, ModelChecks
from .late_start import LateStart

STATIC_STEP_DEVICES = ("cuda",)
Fast = bool | Literal["max"]
"""False is the reference route. "max" adds CUDA graphs and, on a CPU, a repacked copy of the weights."""


class Speedup(Enum):
    UNBRIDGED = "the unbridged model"
    REGROUPING = "continuous batching"
    PREFIX_TREE = "shared prefixes"
    STATIC_STEPS = "CUDA graphs"
    PADDING = "padding"
    BATCHING = "several rows in a pass"


_TREES = (Speedup.PREFIX_TREE, Speedup.STATIC_STEPS)
_FREE_ROWS = (Speedup.REGROUPING, *_TREES)
_FAST = (Speedup.UNBRIDGED, *_FREE_ROWS)


@dataclass(frozen=True)
class Situation:
    """All that the choice depends on, besides what the model's checks say."""

    fast: Fast
    device_type: str
    missing_name: str | None
    changed_setting: str | None
    foreign_code: str | None
    has_dropout: bool
    plain_hooks: dict[nn.Module, str]
    """The modules that have a hook which is not ours, with their names."""
    positioned: dict[PositionedHook, nn.Module]
    """Our hooks, with their hook points."""
    biases: Sequence[KeyBias]
    sequences: Sequences | None

    @property
    def edits(self) -> list[EditHook]:
        return [hook for hook in self.positioned if isinstance(hook, EditHook)]

    @property
    def opaque_part(self) -> str | None:
        """Something that may be random, keep state or look across rows."""
        edits = [
            f"{hook.intervention} is not declared tokenwise" for hook in self.edits if not hook.intervention.tokenwise
        ]
        reasons = [
            *(f"there is a plain hook on {name}" for name in self.plain_hooks.values()),
            *edits,
            *[f"the model's {self.foreign_code} runs code of your own"] * bool(self.foreign_code),
            *["the model is in training mode"] * self.has_dropout,
        ]
        return next(iter(reasons), None)


class Route:
    """The speed-ups that a call drops, each with its reason. `fast=False` drops all that a result could depend on."""

    def __init__(self, situation: Situation, checks: ModelChecks) -> None:
        self._situation, self._checks = situation, checks
        self._dropped: dict[Speedup, str] = {}
        self.is_reference = not situation.fast or situation.missing_name is not None
        self.rows_are_watched = situation.opaque_part is not None
        """Whether a hook relies on seeing every row, in order."""
        self.bridged_hooks: list[PositionedHook] = []
        """A pass in which one of these applies goes through the bridge."""
        self.rope_switch = checks.rope_switch if self._reaches(checks.rope_switch) else None
        for speedups, reason in self._obstacles():
            self._drop(speedups, reason)
        self.bias_in_mask = bool(situation.biases) and self._masks_can_hold_the_bias()
        if situation.biases and not self.bias_in_mask:
            self._drop((Speedup.UNBRIDGED, *_TREES), "only the bridge can bias this model's attention")

    def uses(self, speedup: Speedup) -> bool:
        return speedup not in self._dropped

    @property
    def cache(self) -> CacheKind:
        sequences = self._situation.sequences
        if not self.uses(Speedup.BATCHING) and sequences and sequences.n_contrasts:
            return "none"  # a prompt and its contrast cannot share a step
        if self.is_reference and not self.bias_in_mask and self._checks.has_model_cache:
            return "model"
        return self._checks.best_cache

    @cached_property
    def first_hooked_layer(self) -> int:
        """Below it, rows with the same tokens may be one. That is safe wherever a shared prefix is."""
        layers = (layer_of(hook.site) or 0 for hook in self._situation.positioned)
        return min(layers, default=0) if self.uses(Speedup.PREFIX_TREE) else 0

    def late_start(self) -> LateStart | None:
        return self._checks.late_start(self.first_hooked_layer)

    def require_possible(self, rows: int, batch_size: int | None) -> None:
        if self.rows_are_watched and not self.uses(Speedup.BATCHING) and rows > 1 and batch_size != 1:
            raise ParascopeError(
                f"All rows must be in one batch because {self._situation.opaque_part}, but they cannot be because "
                f"{self._dropped[Speedup.BATCHING]}. Pass batch_size=1, or one input at a time."
            )

    def __str__(self) -> str:
        listed = [s for s in Speedup if s != Speedup.STATIC_STEPS or self._situation.device_type in STATIC_STEP_DEVICES]
        by_reason = {r: [s.value for s in listed if self._dropped.get(s) == r] for r in self._dropped.values()}
        if self.is_reference:
            return f"It takes the reference route, the model as it is, because {self._dropped[Speedup.UNBRIDGED]}."
        used = [speedup.value for speedup in listed if self.uses(speedup) and speedup in _FAST]
        clauses = [f"It uses {' and '.join(used) or 'no speed-up'}"]
        clauses += [f"it does without {' or '.join(names)}, because {why}" for why, names in by_reason.items() if names]
        return "; but ".join(clauses[:2]) + "".join(f"; and {clause}" for clause in clauses[2:]) + "."

    def _drop(self, speedups: Sequence[Speedup], reason: str) -> None:
        self._dropped = dict.fromkeys(speedups, reason) | self._dropped

    def _obstacles(self) -> Iterator[tuple[Sequence[Speedup], str]]:
        """Later checks run the model, so each is made only if its speed-up is still in question."""
        situation, checks = self._situation, self._checks
        if self.is_reference:
            yield _FAST, f"a library no longer has {situation.missing_name}" if situation.fast else "fast is False"
        if reason := situation.opaque_part:
            yield _FREE_ROWS, reason
        if self.uses(Speedup.UNBRIDGED) and (reason := self._why_bridged()):
            yield (Speedup.UNBRIDGED, *_TREES), reason
        if self.uses(Speedup.UNBRIDGED):
            self.bridged_hooks = [hook for hook, point in situation.positioned.items() if not checks.relays(point)]
        if self.bridged_hooks:
            yield _TREES, f"the passes that need {self.bridged_hooks[0].site} go through the bridge"
        if self.rope_switch:
            reason = f"the model's position encoding changes for a whole batch past {self.rope_switch} tokens"
            yield (Speedup.BATCHING, *_FREE_ROWS), reason
        if self.uses(Speedup.REGROUPING) and checks.best_cache != "buffers":
            yield _FREE_ROWS, "the model needs a cache of its own"
        if self.uses(Speedup.REGROUPING) and checks.is_recurrent:
            yield (Speedup.PADDING, *_TREES), "the model has recurrent layers"
        elif self._is_ragged() and not checks.ignores_padding:
            yield (Speedup.BATCHING, *_FREE_ROWS), "padding changes this model's results"
        if situation.biases and self._pads_recurrent_layers() and not checks.score_sites:
            yield [Speedup.BATCHING], "a mask that holds the bias cannot tell recurrent layers of padding"
        if self.uses(Speedup.PREFIX_TREE) and not checks.takes_trees:
            yield _TREES, "the model does not take attention masks of ours"
        if situation.fast != "max":
            yield [Speedup.STATIC_STEPS], 'fast is not "max"'
        elif situation.device_type not in STATIC_STEP_DEVICES or not checks.can_be_graphed:
            yield [Speedup.STATIC_STEPS], "the model's forward pass waits for the device"
        elif late := next(filter(self._applies_after_the_prompt, situation.edits), None):
            yield [Speedup.STATIC_STEPS], f"{late.intervention} applies after the prompt"

    def _why_bridged(self) -> str | None:
        situation, checks = self._situation, self._checks
        if situation.foreign_code or situation.has_dropout:
            return situation.opaque_part
        if situation.changed_setting:
            return f"the model's {situation.changed_setting} was changed"
        if isinstance(checks.unbridged, str):
            return checks.unbridged
        beyond = (name for module, name in situation.plain_hooks.items() if not checks.relays(module))
        return next((f"only the bridge has {name}, where there is a plain hook" for name in beyond), None)

    def _masks_can_hold_the_bias(self) -> bool:
        checks = self._checks
        if self.is_reference and checks.score_sites:
            return False
        # Our mask is too wide for a cache that drops old keys.
        if checks.best_cache == "model" or self._pads_recurrent_layers():
            return False
        unbridged = self.uses(Speedup.UNBRIDGED)
        return all(
            checks.takes_masks(bridged) for bridged in {not unbridged, bool(self.bridged_hooks) or not unbridged}
        )

    def _pads_recurrent_layers(self) -> bool:
        return (
            self._checks.is_recurrent
            and self.uses(Speedup.PADDING)
            and self.uses(Speedup.BATCHING)
            and self._is_ragged()
        )

    def _reaches(self, length: int | None) -> bool:
        sequences = self._situation.sequences
        return bool(length and sequences and max(sequences.limits) > length)

    def _is_ragged(self) -> bool:
        sequences = self._situation.sequences
        return not sequences or self.uses(Speedup.REGROUPING) or len(set(map(len, sequences.tokens))) > 1

    def _applies_after_the_prompt(self, hook: EditHook) -> bool:
        if not (sequences := self._situation.sequences):
            return hook.targets.is_open_ended
        return any(
            last >= end
            for last, end in zip(hook.targets.span(sequences)[1].tolist(), sequences.prompt_lengths, strict=True)
        )
