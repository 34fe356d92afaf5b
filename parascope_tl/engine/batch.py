"""The rows that are being generated, and their keys and values.

Samples that have the same prompt and the same tokens so far are one row. A row splits when its samples draw
different tokens and leaves when they have all finished, and waiting samples take the room that this frees.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..hardware import free_bytes
from ..hooks.positions import Frame
from ..text.sampling import Sampling
from .executor import Session
from .kv_cache import KVCache
from .reading import LastTokens
from .sampler import draw
from .samples import Sample
from .static_steps import COLUMN_STEP, FixedSteps, rounded_rows

Rows = list[list[Sample]]
# Steps between two looks at the tokens. More steps hide the host's work, and waste more on finished rows.
_BURST = 16


class Observer(Protocol):
    """Reads activations while the loop runs."""

    sites: Sequence[str]

    def after_draw(self, rows: Rows, vectors: dict[str, Tensor]) -> None:
        """The samples of each row that have just drawn a token, and the row's vectors at the token before it."""


@dataclass(frozen=True)
class Job:
    """What every batch of one call shares."""

    settings: Sampling
    lengths: Int[Tensor, " row"]
    alike: Sequence[int]
    observer: Observer | None
    reading: LastTokens

    @property
    def room(self) -> int:
        return self.settings.max_tokens - 1


class Batch:
    """Holds up to `size` samples of up to `width` tokens each when they enter. All rows end at one column."""

    def __init__(self, session: Session, job: Job, size: int, width: int, refills: bool, fixed: bool) -> None:
        self.size, self.width, self._job, self._runner = size, width, job, session.runner
        self._rows: Rows = []
        self._column = width
        columns = width + job.room + (job.room // 4 + 1 if refills else 0)
        self._fixed = self._fixed_steps(session, columns + _BURST) if fixed else None
        self._cache = self._fixed.cache if self._fixed else KVCache(self._runner.points.n_layers, size, columns)

    @property
    def samples(self) -> list[Sample]:
        return [sample for row in self._rows for sample in row if not sample.finish]

    def admit(self, session: Session, samples: Sequence[Sample]) -> None:
        """Prefill the samples beside those that are running, and draw a token for each."""
        job, starts = self._job, defaultdict[Hashable, list[Sample]](list)
        for sample in samples:
            edits = job.alike[sample.row] if session.has_edits else None
            starts[sample if session.lockstep else (edits, *sample.prompt, *sample.tokens)].append(sample)
        rows, first_slot = list(starts.values()), len(self._rows)
        if not first_slot:
            self._column = self.width
        self._rows += rows
        sequences = [[*row[0].prompt, *row[0].tokens] for row in rows]
        inputs = torch.tensor([row[0].row for row in rows])
        first_edits = session.edit_span(job.lengths, job.room)[0][inputs]
        for layout in session.arrange(sequences, first_edits, [job.alike[row[0].row] for row in rows]):
            every = [(index, back) for index in layout.members for back in range(-len(sequences[index]), 0)]
            slots, columns = (torch.tensor(every) + torch.tensor([first_slot, self._column])).T
            self._cache.for_prefill(layout.places(every), (slots, columns), slots.unique(), self._column)
            last = layout.places([(index, -1) for index in layout.members])
            job.reading.expect(last)
            logits = session.logits_at(layout, layout.frame(inputs, job.lengths, job.room), last, self._cache)
            self._draw([rows[index] for index in layout.members], logits)
        self._regroup(session)

    def step(self, session: Session) -> None:
        """Give every running sample at least one more token."""
        most = self._job.settings.max_tokens - min(len(sample.tokens) for sample in self.samples)
        steps = min(most, _BURST) if self._fixed else 1
        if self._column + steps > self._cache.shape[1]:
            first = min(*self._starts(), self._column - self.width)
            self._cache.shift_left(len(self._rows), first, self._column)
            self._column -= first
        if self._fixed:
            self._burst(session, self._fixed, steps)
        else:
            self._single_step(session)
        self._column += steps
        self._regroup(session)

    def close(self, keep: bool) -> None:
        """With `keep`, small graphs stay for the next call, which in a notebook often has the same shape."""
        held = sum(buffer.nbytes for buffer in self._cache.buffers)
        if keep and self._fixed and held < free_bytes(self._runner.device) / 32:
            self._runner.keep_steps(self._fixed)
        else:
            self._cache.release()

    def _fixed_steps(self, session: Session, columns: int) -> FixedSteps:
        runner, temperature = self._runner, self._job.settings.temperature
        shape = (rounded_rows(self.size), -(-columns // COLUMN_STEP) * COLUMN_STEP)
        points = [runner.points[site] for site in self._job.reading.sites]
        if kept := runner.take_steps((shape, temperature, points)):
            return kept
        cache = KVCache(runner.points.n_layers, *shape, zeroed=True)
        return FixedSteps(session.plain, cache, temperature, points, runner.model.cfg.n_ctx)

    def _starts(self) -> list[int]:
        """The column of each row's first token. Its last token is not in the cache yet."""
        return [self._column + 1 - row[0].length for row in self._rows]

    def _frame(self, mask: Tensor) -> Frame:
        return Frame.of(mask, 1, torch.tensor([row[0].row for row in self._rows]), self._job.lengths, self._job.room)

    def _single_step(self, session: Session) -> None:
        rows = self._rows
        # In lockstep a finished row runs on, so only its prompt tells where it starts.
        starts = [self.width - len(row[0].prompt) for row in rows] if session.lockstep else self._starts()
        mask = torch.arange(min(starts), self._column + 1) >= torch.tensor(starts).unsqueeze(1)
        self._cache.for_step(len(rows), min(starts), self._column)
        self._job.reading.expect((torch.arange(len(rows)), torch.zeros(len(rows), dtype=torch.long)))
        tokens = torch.tensor([row[0].tokens[-1:] for row in rows])
        self._draw(rows, session.run(tokens, mask, self._frame(mask), self._cache)[:, -1])

    def _burst(self, session: Session, fixed: FixedSteps, steps: int) -> None:
        samples, reading = [row[0] for row in self._rows], self._job.reading
        quantiles = torch.tensor([sample.next_quantiles(steps) for sample in samples]).T
        reading.expect(None)
        with session.passing(self._frame(torch.zeros(len(samples), 1, dtype=torch.bool))):  # no hook has a hit in it
            drawn, vectors = fixed.run([own.tokens[-1] for own in samples], self._starts(), self._column, quantiles)
        for step, tokens in enumerate(drawn):
            rows = [[] if sample.finish else [sample] for sample in samples]
            live = [token for token, row in zip(tokens, rows, strict=True) if row]
            self._push(rows, live, dict(zip(reading.sites, vectors[step], strict=True)) if vectors else {})

    def _draw(self, rows: Rows, logits: Float[Tensor, "row vocab"]) -> None:
        live = [[sample for sample in row if not sample.finish] for row in rows]
        owners = torch.tensor([slot for slot, row in enumerate(live) for _ in row])
        quantiles = torch.tensor([sample.next_quantiles(1)[0] for row in live for sample in row])
        tokens = draw(logits, owners.to(logits.device), quantiles.to(logits.device), self._job.settings.temperature)
        self._push(live, tokens.tolist(), self._job.reading.vectors)

    def _push(self, rows: Rows, tokens: Sequence[int], vectors: dict[str, Tensor]) -> None:
        for sample, token in zip((sample for row in rows for sample in row), tokens, strict=True):
            sample.push(token)
        if self._job.observer:
            self._job.observer.after_draw(rows, vectors)

    def _regroup(self, session: Session) -> None:
        """Split and drop rows. A row stays in its place where it can, so few are copied."""
        if session.lockstep:
            self._rows = self._rows if self.samples else []
            return
        branches: dict[tuple[int, Hashable], list[Sample]] = defaultdict(list)
        for slot, row in enumerate(self._rows):
            for sample in row:
                if not sample.finish:  # a burst cannot split a row, so there each sample gets its own at once
                    branches[slot, sample if self._fixed else sample.tokens[-1]].append(sample)
        placed: dict[int, list[Sample]] = {}
        moving = []
        for (slot, _), branch in branches.items():
            if slot < len(branches) and slot not in placed:
                placed[slot] = branch
            else:
                moving.append((slot, branch))
        free = [slot for slot in range(len(branches)) if slot not in placed]
        if moving:
            self._cache.copy_rows(torch.tensor([slot for slot, _ in moving]), torch.tensor(free), self._column)
            placed |= {slot: branch for slot, (_, branch) in zip(free, moving, strict=True)}
        self._rows = [placed[slot] for slot in range(len(branches))]
