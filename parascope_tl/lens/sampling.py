"""The one sampling loop.

Samples that have the same prompt and the same tokens so far are one row of the batch. A row splits when its
samples draw different tokens, and leaves when they have all finished.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields, replace
from math import ceil
from typing import Any, Protocol, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from tqdm.auto import tqdm

from ..errors import ParascopeError, require_positive
from .boundaries import BoundaryRule, as_rule
from .capture import bar_options
from .draws import draw, uniforms
from .hardware import free_bytes, length_groups
from .hooks import Hook, PositionedHook
from .kv_cache import KVCache
from .positions import Frame, left_pad
from .runner import Runner, Session
from .text import Codec, TextStream

_MOST_ROWS = {"cpu": 512}
_MOST_ROWS_ON_ACCELERATOR = 4096
_LONG_RUN = 16


@dataclass(frozen=True)
class Sampling:
    samples: int = 1
    """How many continuations each prompt gets."""
    temperature: float = 0.3
    """0 takes the likeliest token. There is no top-k or top-p."""
    max_tokens: int = 128
    seed: int = 0
    stop: BoundaryRule | None = None
    """Stop when the first unit of this rule is complete."""
    ignore_eos: bool = False
    batch_size: int | None = None
    """The most samples in one batch. By default, as many as memory allows."""
    first_row: int = 0
    """The number of the first prompt, so that a job cut into calls draws what one call would."""
    progress: bool = True

    @classmethod
    def of(cls, stop: str | BoundaryRule | None = None, **settings: Any) -> Self:
        """From a caller's keywords."""
        known = [field.name for field in fields(cls)]
        if unknown := settings.keys() - set(known):
            raise ParascopeError(f"There is no setting called {min(unknown)!r}. Use {', '.join(known)}.")
        return cls(stop=as_rule(stop) if stop else None, **settings)

    def __post_init__(self) -> None:
        require_positive(samples=self.samples, max_tokens=self.max_tokens, batch_size=self.batch_size)
        if not self.temperature >= 0 or self.seed < 0:
            raise ParascopeError(f"temperature and seed must be 0 or more, not {self.temperature} and {self.seed}.")


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    """The new ids as they were drawn, including the one that ended the sample."""
    text: str
    """Their text, without the EOS. Under a boundary rule, the first unit only."""
    finish: str
    """'eos', 'length', or the name of the boundary rule."""

    @property
    def text_tokens(self) -> list[int]:
        """The ids without the EOS."""
        return self.tokens[:-1] if self.finish == "eos" else self.tokens


class Sample:
    """A generation in progress."""

    def __init__(self, row: int, index: int, codec: Codec, eos: frozenset[int], settings: Sampling) -> None:
        self.row, self.index = row, index
        self.tokens: list[int] = []
        self.text = ""
        self.finish: str | None = None
        self._codec, self._eos, self._settings = codec, eos, settings
        self._stream = TextStream(codec)

    def push(self, token: int) -> None:
        settings = self._settings
        self.tokens.append(token)
        if token in self._eos and not settings.ignore_eos:
            self.finish = "eos"
            return
        self.text += self._stream.push(token)
        if settings.stop and settings.stop.is_complete(self.text):
            self.finish = settings.stop.name
        elif len(self.tokens) == settings.max_tokens:
            self.finish = "length"

    def result(self) -> Generation:
        assert self.finish is not None
        generation, stop = Generation(self.tokens, "", self.finish), self._settings.stop
        text = self._codec.decode(generation.text_tokens)
        return replace(generation, text=stop.first_unit(text) if stop else text)


class Observer(Protocol):
    """Reads activations while the loop runs."""

    readers: Sequence[PositionedHook]

    def after_draw(self, rows: Sequence[Sequence[Sample]]) -> None:
        """Called with the samples of each batch row, in the order of the passes since the last call."""


def generate(
    runner: Runner,
    codec: Codec,
    eos: frozenset[int],
    prompts: Sequence[Sequence[int]],
    settings: Sampling,
    hooks: Sequence[Hook] = (),
    observer: Observer | None = None,
) -> list[Generation]:
    """The samples of the first prompt, then those of the second, and so on."""
    samples = [
        Sample(row, index, codec, eos, settings) for row in range(len(prompts)) for index in range(settings.samples)
    ]
    readers = observer.readers if observer else ()
    total = len(samples) * settings.max_tokens
    with (
        runner.session(hooks, readers, long=settings.max_tokens >= _LONG_RUN) as session,
        tqdm(total=total, desc="sampling", unit="token", **bar_options(settings.progress)) as bar,
    ):
        queue = samples if session.lockstep else sorted(samples, key=lambda sample: -len(prompts[sample.row]))
        while queue:
            size = settings.batch_size or len(queue)
            if not (settings.batch_size or session.lockstep):
                size = _batch_size(runner, len(prompts[queue[0].row]), settings.max_tokens, len(queue))
            _Batch(runner, session, prompts, queue[:size], settings).run(bar.update, observer)
            queue = queue[size:]
    return [sample.result() for sample in samples]


def _batch_size(runner: Runner, prompt_length: int, max_tokens: int, waiting: int) -> int:
    cfg, device = runner.model.cfg, runner.device
    itemsize = next(runner.backend.root.parameters()).element_size()
    per_token = 2 * cfg.n_layers * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head * itemsize
    per_row = per_token * (prompt_length + max_tokens) + 3 * 4 * cfg.d_vocab
    most = min(_MOST_ROWS.get(device.type, _MOST_ROWS_ON_ACCELERATOR), max(1, free_bytes(device) // 2 // per_row))
    return ceil(waiting / ceil(waiting / most))  # even batches, so that the last is not a stub


class _Batch:
    def __init__(
        self,
        runner: Runner,
        session: Session,
        prompts: Sequence[Sequence[int]],
        samples: Sequence[Sample],
        settings: Sampling,
    ) -> None:
        self._session, self._prompts, self._settings = session, prompts, settings
        self._device = runner.device
        self._lengths = torch.tensor([len(prompt) for prompt in prompts])
        self._quantiles = {
            sample: uniforms(settings.seed, settings.first_row + sample.row, sample.index, settings.max_tokens)
            for sample in samples
        }
        shared: dict[Hashable, list[Sample]] = defaultdict(list)
        for sample in samples:
            same_start = sample.row if session.has_edits else tuple(prompts[sample.row])
            shared[sample if session.lockstep else same_start].append(sample)
        self._rows = list(shared.values())
        self._width = max(len(prompts[sample.row]) for sample in samples)
        self._cache = KVCache(runner.points.n_layers, len(samples), self._width, settings.max_tokens - 1)

    def run(self, advance: Callable[[int], object], observer: Observer | None) -> None:
        try:
            logits = self._prefill()
            for step in range(self._settings.max_tokens):
                advance(self._draw(logits, step))
                if observer:
                    observer.after_draw(self._rows)
                if all(sample.finish for row in self._rows for sample in row):
                    return
                if not self._session.lockstep:
                    self._regroup(self._width + step)
                logits = self._step(step)
        finally:
            self._cache.release()

    def _prefill(self) -> Float[Tensor, "batch vocab"]:
        prompts = [self._prompts[row[0].row] for row in self._rows]
        # The rows are already longest first, so each group is a run of them.
        groups = [list(range(len(prompts)))]
        if not self._session.lockstep:
            groups = length_groups([len(prompt) for prompt in prompts], self._device)
        logits = []
        for group in groups:
            rows = slice(group[0], group[-1] + 1)
            tokens, mask = left_pad(prompts[rows])
            first = self._width - tokens.shape[1]
            self._cache.aim(rows, first, first)
            frame = self._frame(mask, tokens.shape[1], self._rows[rows])
            self._session.check_positions(frame)
            logits.append(self._session.run(tokens, mask, frame, self._cache)[:, -1])
        return torch.cat(logits)

    def _step(self, step: int) -> Float[Tensor, "batch vocab"]:
        leaders = [row[0] for row in self._rows]
        lengths = self._lengths[[sample.row for sample in leaders]]
        longest = int(lengths.max())
        mask = torch.arange(longest + step + 1) >= (longest - lengths).unsqueeze(1)
        tokens = torch.tensor([sample.tokens[-1:] for sample in leaders])
        self._cache.aim(slice(0, len(leaders)), self._width - longest, self._width + step)
        return self._session.run(tokens, mask, self._frame(mask, 1, self._rows), self._cache)[:, -1]

    def _frame(self, mask: Bool[Tensor, "batch key"], new: int, rows: Sequence[Sequence[Sample]]) -> Frame:
        inputs = torch.tensor([row[0].row for row in rows])
        return Frame.of(mask, new, inputs, self._lengths, room=self._settings.max_tokens - 1)

    def _draw(self, logits: Float[Tensor, "batch vocab"], step: int) -> int:
        """Give each unfinished sample a token, and count the tokens that are now off the job."""
        live = [(slot, sample) for slot, row in enumerate(self._rows) for sample in row if not sample.finish]
        owners = torch.tensor([slot for slot, _ in live])
        quantiles = torch.tensor([self._quantiles[sample][step] for _, sample in live])
        tokens = draw(logits, owners, quantiles, self._settings.temperature)
        for (_, sample), token in zip(live, tokens, strict=True):
            sample.push(token)
        return sum(self._settings.max_tokens - step if sample.finish else 1 for _, sample in live)

    def _regroup(self, columns: int) -> None:
        """Split and drop rows. A row stays in its place where it can, so few are copied."""
        branches: dict[tuple[int, int], list[Sample]] = defaultdict(list)
        for slot, row in enumerate(self._rows):
            for sample in row:
                if not sample.finish:
                    branches[slot, sample.tokens[-1]].append(sample)
        placed: dict[int, list[Sample]] = {}
        moving = []
        for (slot, _), branch in branches.items():
            if slot < len(branches) and slot not in placed:
                placed[slot] = branch
            else:
                moving.append((slot, branch))
        free = [slot for slot in range(len(branches)) if slot not in placed]
        if moving:
            self._cache.copy_rows(torch.tensor([slot for slot, _ in moving]), torch.tensor(free), columns)
            placed |= {slot: branch for slot, (_, branch) in zip(free, moving, strict=True)}
        self._rows = [placed[slot] for slot in range(len(branches))]
