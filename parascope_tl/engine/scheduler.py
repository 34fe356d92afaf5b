"""The one sampling loop. It keeps a batch full from a queue, and shrinks the batch when memory runs out."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Self

from tqdm.auto import tqdm

from .. import processes
from ..errors import ParascopeError
from ..hardware import bar_options, free_bytes, is_out_of_memory
from ..hooks.interventions import Guidance
from ..text.sampling import Generation, Sampling
from .batch import LastTokens, OnDraw, RunningBatch, Sample
from .engine import Call, Engine
from .executor import Executor
from .route import Speedup
from .sampler import Sampler
from .static_steps import NeedsHost

_MOST_ROWS = {"cpu": 512}
_MOST_ROWS_ON_ACCELERATOR = 2048
# So few rows start without a look at what their cache needs.
_FEW_ROWS = 8


class Scheduler:
    """`on_draw` is told of every draw, with the vectors at `sites` that it was made from."""

    def __init__(
        self,
        engine: Engine,
        call: Call,
        settings: Sampling,
        eos: frozenset[int],
        guidance: Guidance | None = None,
        sites: Sequence[str] = (),
        on_draw: OnDraw | None = None,
    ) -> None:
        assert call.sequences is not None
        prompts = len(call.sequences) - call.sequences.n_contrasts
        settings.require_within_limit(prompts)
        self.samples = [
            Sample(call.sequences, row, index, eos, settings, followed=on_draw is not None)
            for row in range(prompts)
            for index in range(settings.samples)
        ]
        self._call = replace(call, batch_size=settings.batch_size, samples=settings.samples, generates=True)
        self._engine, self._settings, self._sampler = engine, settings, Sampler.of(settings, guidance)
        self._reading, self._on_draw, self._most = LastTokens(engine, sites), on_draw, settings.batch_size
        self._waiting = self.samples
        """Not yet meant for any batch."""
        self._queue: deque[Sample] = deque()
        """Meant for the current batch."""
        self._batch: RunningBatch | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close(keep=False)

    def finish(self) -> list[Generation]:
        """The samples of the first prompt, then those of the second, and so on."""
        is_shared = processes.count() > 1 and not self._on_draw and not self._engine.route(self._call).rows_are_watched
        if is_shared:
            self._waiting = list(processes.share(self.samples))
        self.proceed()
        if is_shared:
            self._exchange()
        return [sample.result() for sample in self.samples]

    def proceed(self, until: Callable[[], bool] = lambda: False) -> None:
        """Run to the end or until told to pause. In a pause no hook of this call is on the model."""
        most, total = self._settings.max_tokens, len(self._waiting) * self._settings.max_tokens
        with (
            self._engine.running(self._call, self._reading.readers) as executor,
            tqdm(total=total, desc="sampling", unit="token", **bar_options(self._settings.progress)) as bar,
        ):
            while (self._waiting or self._batch) and not until():
                self._advance_or_shrink(executor)
                running = self._batch.samples if self._batch else []
                unfinished = (len(self._waiting) + len(self._queue) + len(running)) * most
                bar.update(total - unfinished + sum(len(sample.tokens) for sample in running) - bar.n)

    def _advance_or_shrink(self, executor: Executor) -> None:
        try:
            self._advance(executor)
            return
        except NeedsHost:
            self._engine.checks.can_be_graphed = False
        except RuntimeError as error:
            if not is_out_of_memory(error) or self._batch is None:
                raise
            if not executor.route.uses(Speedup.REGROUPING) or self._batch.size == 1:
                raise ParascopeError(
                    f"Out of memory with {self._batch.size} rows. Lower batch_size or max_tokens, or shorten the input."
                ) from None
            self._most = self._batch.size // 2
            logging.getLogger(__name__).warning("Out of memory, so the batch shrinks to %d samples.", self._most)
        # The tokens so far are kept, and are prefilled with the prompt when the sample enters again.
        self._waiting = [*(self._batch.samples if self._batch else []), *self._queue, *self._waiting]
        self._queue.clear()
        self._close(keep=False)

    def _advance(self, executor: Executor) -> None:
        batch = self._batch = self._batch or self._open(executor)
        free = batch.size - len(batch.samples)
        # A prefill is worth a pass of its own once an eighth of the batch is free.
        if self._queue and free >= min(len(self._queue), max(1, batch.size // 8)):
            batch.admit(executor, [self._queue.popleft() for _ in range(min(free, len(self._queue)))])
        else:
            batch.step(executor)
        if not self._queue and not batch.samples:
            self._close(keep=True)

    def _open(self, executor: Executor) -> RunningBatch:
        """A batch for the longest waiting samples, and for as many others as are worth padding to their length."""
        route, waiting, steps = executor.route, self._waiting, self._settings.max_tokens - 1
        if route.uses(Speedup.REGROUPING):
            reach = max(sample.length for sample in waiting) + steps
            size = self._most or (
                len(waiting) if len(waiting) <= _FEW_ROWS else self._samples_that_fit(reach + steps // 4)
            )
            shortest = 0 if len(waiting) <= size else reach // 2 - steps
            # Prompts that start alike enter together.
            chosen = sorted((s for s in waiting if s.length >= shortest), key=lambda sample: list(sample.prompt))
            self._waiting = [sample for sample in waiting if sample.length < shortest]
        else:
            size = (self._most or len(waiting)) if route.uses(Speedup.BATCHING) else 1
            chosen, self._waiting = waiting[:size], waiting[size:]
        self._queue.extend(chosen)
        shape = (min(size, len(chosen)), max(sample.length for sample in chosen))
        parts = (self._settings, self._sampler, self._reading, self._on_draw)
        return RunningBatch(self._engine, executor, *parts, shape, refills=len(chosen) > size)

    def _samples_that_fit(self, columns: int) -> int:
        engine, rows = self._engine, 2 if self._sampler.guidance else 1
        per_token, recurrent = engine.checks.cache_bytes
        per_row = per_token * columns + 2 * recurrent + 3 * 4 * engine.model.cfg.d_vocab
        most = _MOST_ROWS.get(engine.device.type, _MOST_ROWS_ON_ACCELERATOR)
        return max(1, min(most, free_bytes(engine.device) // 2 // per_row) // rows)

    def _close(self, keep: bool) -> None:
        if self._batch:
            self._batch.close(keep)
        self._batch = None

    def _exchange(self) -> None:
        """Give every process the tokens that the others drew."""
        drawn = processes.joined([(sample.tokens, sample.log_probs) for sample in processes.share(self.samples)])
        for sample, (tokens, log_probs) in zip(self.samples, drawn, strict=True):
            for token, log_prob in zip_longest(tokens, log_probs, fillvalue=0) if not sample.finish else ():
                sample.push(token, log_prob)
