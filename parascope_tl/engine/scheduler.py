"""The one sampling loop. It keeps a batch full from a queue, and shrinks the batch when memory runs out."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self

import torch
from tqdm.auto import tqdm

from .. import processes
from ..errors import ParascopeError
from ..hardware import bar_options, free_bytes, is_out_of_memory
from ..hooks.attaching import Hook
from ..text.codec import Codec
from ..text.sampling import Generation, Sampling
from .batch import Batch, Job, Observer
from .engine import Runner
from .executor import Session
from .reading import LastTokens
from .samples import Sample
from .static_steps import NeedsHost

_MOST_ROWS = {"cpu": 512}
_MOST_ROWS_ON_ACCELERATOR = 2048
# About the steps in which repacked weights repay their making.
_LONG_RUN = 32
_FIXED_STEP_DEVICES = ("cuda",)
# Making a graph takes as long as three plain steps.
_FEWEST_FIXED_STEPS = 6


class Loop:
    """Prompts with the same number in `alike` get the same edits, so they may share a start's computation."""

    def __init__(
        self,
        runner: Runner,
        codec: Codec,
        prompts: Sequence[Sequence[int]],
        settings: Sampling,
        hooks: Sequence[Hook] = (),
        observer: Observer | None = None,
        alike: Sequence[int] | None = None,
    ) -> None:
        settings.require_within_limit(len(prompts))
        eos, lengths = runner.backend.eos_tokens(), torch.tensor([len(prompt) for prompt in prompts])
        self.samples = [
            Sample(row, index, prompt, codec, eos, settings, followed=observer is not None)
            for row, prompt in enumerate(prompts)
            for index in range(settings.samples)
        ]
        reading = LastTokens(runner, observer.sites if observer else ())
        self._job = Job(settings, lengths, alike or range(len(prompts)), observer, reading)
        self._runner, self._hooks, self._most = runner, hooks, settings.batch_size
        self._waiting = self.samples
        """Not yet meant for any batch."""
        self._queue: deque[Sample] = deque()
        """Meant for the current batch."""
        self._batch: Batch | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close(keep=False)

    def finish(self) -> list[Generation]:
        """The samples of the first prompt, then those of the second, and so on."""
        shared = processes.count() > 1 and not self._job.observer
        if shared:
            self._waiting = list(processes.share(self.samples))
        self.proceed()
        if shared:
            self._exchange()
        return [sample.result() for sample in self.samples]

    def proceed(self, until: Callable[[], bool] = lambda: False) -> None:
        """Run to the end or until told to pause. In a pause no hook of this loop is on the model."""
        settings, own = self._job.settings, len(self._waiting)
        with (
            self._runner.session(self._hooks, self._job.reading.readers, long=settings.max_tokens >= _LONG_RUN) as run,
            tqdm(
                total=own * settings.max_tokens, desc="sampling", unit="token", **bar_options(settings.progress)
            ) as bar,
        ):
            while (self._waiting or self._batch) and not until():
                self._advance_or_shrink(run)
                running = self._batch.samples if self._batch else []
                unfinished = (len(self._waiting) + len(self._queue) + len(running)) * settings.max_tokens
                bar.update(bar.total - unfinished + sum(len(sample.tokens) for sample in running) - bar.n)

    def _advance_or_shrink(self, session: Session) -> None:
        try:
            self._advance(session)
            return
        except NeedsHost:
            self._runner.can_be_graphed = False
        except RuntimeError as error:
            if not is_out_of_memory(error) or self._batch is None:
                raise
            if session.lockstep or self._batch.size == 1:
                raise ParascopeError(
                    f"Out of memory with {self._batch.size} rows. Lower batch_size or max_tokens, or shorten the input."
                ) from None
            self._most = self._batch.size // 2
            logging.getLogger(__name__).warning("Out of memory, so the batch shrinks to %d samples.", self._most)
        # The tokens so far are kept, and are prefilled with the prompt when the sample enters again.
        self._waiting = [*(self._batch.samples if self._batch else []), *self._queue, *self._waiting]
        self._queue.clear()
        self._close(keep=False)

    def _advance(self, session: Session) -> None:
        batch = self._batch = self._batch or self._open(session)
        running = len(batch.samples)
        # A prefill is worth a pass of its own once an eighth of the batch is free.
        if self._queue and batch.size - running >= min(len(self._queue), max(1, batch.size // 8)):
            batch.admit(session, [self._queue.popleft() for _ in range(min(batch.size - running, len(self._queue)))])
        else:
            batch.step(session)
        if not self._queue and not batch.samples:
            self._close(keep=True)

    def _open(self, session: Session) -> Batch:
        """A batch for the longest waiting samples, and for as many others as are worth padding to their length."""
        job, waiting = self._job, self._waiting
        if session.lockstep:
            size = self._most or len(waiting)
            chosen, self._waiting = waiting[:size], waiting[size:]
        else:
            reach = max(sample.length for sample in waiting) + job.room
            size = self._most or _rows_that_fit(self._runner, reach + job.room // 4)
            shortest = 0 if len(waiting) <= size else reach // 2 - job.room
            # Prompts that start alike enter together.
            chosen = sorted((own for own in waiting if own.length >= shortest), key=lambda own: list(own.prompt))
            self._waiting = [own for own in waiting if own.length < shortest]
        self._queue.extend(chosen)
        width, refills = max(sample.length for sample in chosen), len(chosen) > size
        return Batch(session, job, min(size, len(chosen)), width, refills, self._suits_fixed_steps(session))

    def _suits_fixed_steps(self, session: Session) -> bool:
        job = self._job
        edits_end_with_prompt = bool((session.edit_span(job.lengths, job.room)[1] < job.lengths).all())
        pays = session.device.type in _FIXED_STEP_DEVICES and job.room >= _FEWEST_FIXED_STEPS
        return pays and session.is_free and edits_end_with_prompt and self._runner.can_be_graphed

    def _close(self, keep: bool) -> None:
        if self._batch:
            self._batch.close(keep)
        self._batch = None

    def _exchange(self) -> None:
        """Give every process the tokens that the others drew."""
        table = torch.zeros(len(self.samples), self._job.settings.max_tokens, dtype=torch.int32)
        for row, sample in zip(table, self.samples, strict=True):
            row[: len(sample.tokens)] = torch.tensor(sample.tokens)
        for row, sample in zip(processes.total(table), self.samples, strict=True):
            tokens = iter(row.tolist())
            while not sample.finish:
                sample.push(next(tokens))


def _rows_that_fit(runner: Runner, columns: int) -> int:
    cfg, device = runner.model.cfg, runner.device
    itemsize = next(runner.backend.root.parameters()).element_size()
    per_token = 2 * cfg.n_layers * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head * itemsize
    per_row = per_token * columns + 3 * 4 * cfg.d_vocab
    room = free_bytes(device) // 2
    return min(_MOST_ROWS.get(device.type, _MOST_ROWS_ON_ACCELERATOR), max(1, room // per_row))
