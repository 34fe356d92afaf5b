"""The samples that are being generated, as rows of one batch with their cache.

Samples that have the same prompt, edits and tokens so far are one row. A row splits when its samples draw different
tokens and leaves when they have all finished, and waiting samples take its place.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import ParascopeError
from ..hardware import free_bytes
from ..hooks.hook_points import STREAM
from ..hooks.positions import NO_TOKENS, Sequences, TokenIndices, TokenMap
from ..text.codec import TextStream
from ..text.sampling import Generation, Sampling
from .backends import AnyCache
from .engine import Engine
from .executor import Executor, Reader
from .kv_cache import KVCache, ModelCache
from .packing import Places
from .route import Speedup
from .sampler import BROKEN, Sampler, uniforms
from .static_steps import StaticSteps, StepKind, static_shape

# Static steps between two looks at the tokens. More steps hide the host's work, and waste more on finished rows.
_BURST = 16
# Making a graph takes as long as three plain steps.
_FEWEST_STATIC_STEPS = 6


class Sample:
    """A generation in progress. Its `text` grows only if it is `followed` or has a rule to stop by."""

    def __init__(
        self, sequences: Sequences, row: int, index: int, eos: frozenset[int], settings: Sampling, followed: bool
    ) -> None:
        self.sequence, self.index, self.prompt = row, index, sequences.tokens[row]
        self.tokens: list[int] = []
        self.log_probs: list[float] = []
        self.text = ""
        self.finish: str | None = None
        self.contrast = Contrast(self, sequences) if sequences.n_contrasts else None
        self._codec, self._eos, self._settings = sequences.codec, eos, settings
        self._stream = TextStream(self._codec, self.prompt) if followed or settings.stop else None
        self._quantiles: list[float] = []

    @property
    def length(self) -> int:
        """Of the longer of its rows."""
        return max(len(self.prompt), len(self.contrast.prompt) if self.contrast else 0) + len(self.tokens)

    def next_quantiles(self, count: int) -> list[float]:
        """The random numbers of the next tokens. Those past the end are never used."""
        settings = self._settings
        if settings.temperature and not self._quantiles:
            self._quantiles = uniforms(
                settings.seed, settings.first_row + self.sequence, self.index, settings.max_tokens
            )
        return (self._quantiles[len(self.tokens) : len(self.tokens) + count] + [1.0] * count)[:count]

    def push(self, token: int, log_prob: float = 0.0) -> None:
        if token == BROKEN:
            raise ParascopeError(
                "The model's logits hold NaN or infinity. Check the hooks and their values; if the model is in "
                "float16, load it in bfloat16 or float32."
            )
        settings = self._settings
        self.tokens.append(token)
        if settings.log_probs:
            self.log_probs.append(log_prob)
        if token in self._eos and not settings.ignore_eos:
            self.finish = "eos"
        else:
            self.text += self._stream.push(token) if self._stream else ""
            if settings.stop and settings.stop.is_complete(self.text):
                self.finish = settings.stop.name
            elif len(self.tokens) == settings.max_tokens:
                self.finish = "length"
        if self.finish:
            self._quantiles = []

    def result(self) -> Generation:
        assert self.finish is not None
        generation, stop = Generation(self.tokens, "", self.finish, self.log_probs or None), self._settings.stop
        text = self._codec.decode_after(self.prompt, generation.text_tokens)
        return replace(generation, text=stop.first_unit(text) if stop else text)


class Contrast:
    """A sample's second row under guidance. It has another prompt, and then the sample's tokens."""

    def __init__(self, sample: Sample, sequences: Sequences) -> None:
        self.sample, self.tokens = sample, sample.tokens
        self.sequence = sample.sequence + sequences.n_contrasts
        self.prompt = sequences.tokens[self.sequence]

    @property
    def finish(self) -> str | None:
        return self.sample.finish


Row = list[Sample | Contrast]
OnDraw = Callable[[Sequence[Sample], Sequence[int], dict[str, Tensor]], None]
"""Gets the samples that have just drawn, their rows, and every row's vectors at the token before the draw."""


class LastTokens:
    """Reads the vectors from which the latest tokens were drawn."""

    def __init__(self, engine: Engine, sites: Sequence[str]) -> None:
        self.sites, self.vectors = list(sites), dict[str, Tensor]()
        self.readers = [Reader(site, engine.current_pass, self.vectors.__setitem__) for site in sites]

    def expect(self, places: Places | None) -> None:
        wanted = TokenIndices.at(places) if places else NO_TOKENS
        for reader in self.readers:
            reader.wanted = wanted


class RunningBatch:
    """Holds up to `size` samples of up to `width` tokens each when they enter. All rows end at one column."""

    def __init__(
        self,
        engine: Engine,
        executor: Executor,
        settings: Sampling,
        sampler: Sampler,
        reading: LastTokens,
        on_draw: OnDraw | None,
        shape: tuple[int, int],
        refills: bool,
    ) -> None:
        (self.size, self.width), self._engine, self._max_tokens = shape, engine, settings.max_tokens
        self._sampler, self._reading, self._on_draw = sampler, reading, on_draw
        self._rows: list[Row] = []
        self._column, self._regroups = self.width, executor.route.uses(Speedup.REGROUPING)
        steps, rows = settings.max_tokens - 1, self.size * (2 if sampler.guidance else 1)
        columns = self.width + steps + (steps // 4 + 1 if refills else 0)
        self._static = self._static_steps(executor, rows, columns + _BURST)
        self._cache = self._static.cache if self._static else self._new_cache(executor, rows, columns)

    @property
    def samples(self) -> list[Sample]:
        return [member for row in self._rows for member in row if isinstance(member, Sample) and not member.finish]

    def admit(self, executor: Executor, samples: Sequence[Sample]) -> None:
        """Prefill the samples beside those that are running, and draw a token for each."""
        rows = defaultdict[Hashable, Row](list)
        members: Row = [*samples, *(sample.contrast for sample in samples if sample.contrast)]
        for member in members:
            same = (executor.edit_groups[member.sequence], *member.prompt, *member.tokens) if self._regroups else member
            rows[same].append(member)
        if not (first := len(self._rows)):
            self._column = self.width
        self._rows += rows.values()
        self._prefill(executor, first)
        self._regroup()

    def step(self, executor: Executor) -> None:
        """Give every running sample at least one more token."""
        samples, switch = self.samples, executor.route.rope_switch
        most = self._max_tokens - min(len(sample.tokens) for sample in samples)
        steps = min(most, _BURST) if self._static else 1
        if isinstance(self._cache, KVCache) and self._column + steps > self._cache.shape[1]:
            first = min(*self._starts(), self._column - self.width)
            self._cache.shift_left(len(self._rows), first, self._column)
            self._column -= first
        self._column += steps
        if self._cache is None or (switch and samples[0].length == switch + 1):  # the cached keys no longer hold
            self._prefill(executor, 0)
        elif self._static:
            self._burst(executor, self._static, self._column - steps, steps)
        else:
            self._single_step(executor, self._column - 1)
        self._regroup()

    def close(self, keep: bool) -> None:
        """With `keep`, small graphs stay for the next call."""
        if keep and self._static and self._static.cache.key_value_bytes < free_bytes(self._engine.device) / 32:
            self._engine.kept_steps.keep(self._static)
        elif isinstance(self._cache, KVCache):
            self._cache.release()

    def _new_cache(self, executor: Executor, rows: int, columns: int) -> AnyCache:
        if (kind := executor.route.cache) != "buffers":
            return ModelCache() if kind == "model" else None
        return KVCache(self._engine.backend.config, self._engine.points.n_layers, rows, columns)

    def _static_steps(self, executor: Executor, rows: int, columns: int) -> StaticSteps | None:
        engine, sites = self._engine, self._reading.sites
        is_possible = executor.route.uses(Speedup.STATIC_STEPS) and engine.checks.can_be_graphed
        if not is_possible or self._max_tokens <= _FEWEST_STATIC_STEPS or not all(s.endswith(STREAM) for s in sites):
            return None
        points = tuple(engine.points[site] for site in sites)
        kind = StepKind(static_shape(rows, columns), self._sampler, executor.route.bias_in_mask, points)
        if kept := engine.kept_steps.take(kind):
            return kept
        cache = KVCache(engine.backend.config, engine.points.n_layers, *kind.shape, zeroed=True)
        return StaticSteps(executor.unbridged, cache, kind, engine.model.cfg.n_ctx, engine.device)

    def _tokens_of(self, row: int) -> list[int]:
        member = self._rows[row][0]
        return [*member.prompt, *member.tokens]

    def _starts(self, column: int | None = None) -> list[int]:
        """The column of each row's first token, when its last token is about to be written at `column`."""
        if not self._regroups:  # a finished row runs on, so only its prompt tells where it starts
            return [self.width - len(row[0].prompt) for row in self._rows]
        end = (self._column if column is None else column) + 1
        return [end - len(row[0].prompt) - len(row[0].tokens) for row in self._rows]

    def _token_map(self, executor: Executor, mask: Tensor) -> TokenMap:
        owners = torch.tensor([row[0].sequence for row in self._rows])
        return TokenMap.of_mask(executor.sequences, owners, mask, 1, self._tokens_of)

    def _prefill(self, executor: Executor, first: int) -> None:
        """Run the rows from `first` on from their first token."""
        lists, cache = [self._tokens_of(row) for row in range(first, len(self._rows))], self._cache
        order, logits, vectors = [], [], []
        for packed in executor.pack(lists, [row[0].sequence for row in self._rows[first:]]):
            members = torch.tensor(packed.members) + first
            if isinstance(cache, KVCache):
                every = [(index, back) for index in packed.members for back in range(-len(lists[index]), 0)]
                rows, columns = (torch.tensor(every) + torch.tensor([first, self._column])).T
                cache.for_prefill(packed.places(every), (rows, columns), members, self._column)
            elif cache is not None:
                cache.state = None
            self._reading.expect(last := packed.places([(index, -1) for index in packed.members]))
            logits.append(executor.prefill(packed, last, cache))
            if isinstance(cache, KVCache):
                cache.keep_recurrent_states(members)
            order += members.tolist()
            vectors.append(dict(self._reading.vectors))
        joined = {site: torch.cat([part[site] for part in vectors]) for site in self._reading.sites}
        self._draw([self._rows[row] for row in order], torch.cat(logits), joined)

    def _single_step(self, executor: Executor, column: int) -> None:
        rows, starts = self._rows, self._starts(column)
        mask = torch.arange(min(starts), column + 1) >= torch.tensor(starts).unsqueeze(1)
        if isinstance(self._cache, KVCache):
            self._cache.for_step(len(rows), min(starts), column)
        self._reading.expect((torch.arange(len(rows)), torch.zeros(len(rows), dtype=torch.long)))
        tokens = torch.tensor([row[0].tokens[-1:] for row in rows])
        self._draw(
            rows, executor.step(tokens, mask, self._token_map(executor, mask), self._cache), self._reading.vectors
        )

    def _draw(self, rows: Sequence[Row], logits: Float[Tensor, "row vocab"], vectors: dict[str, Tensor]) -> None:
        row_of = {member: number for number, row in enumerate(rows) for member in row if not member.finish}
        samples = [member for member in row_of if isinstance(member, Sample)]
        drawn_from = torch.tensor([(row_of[sample], row_of[sample.contrast or sample]) for sample in samples])
        quantiles = torch.tensor([sample.next_quantiles(1)[0] for sample in samples])
        main, contrasts = drawn_from.T.to(logits.device)
        tokens, log_probs = self._sampler(logits, main, contrasts, quantiles.to(logits.device))
        floats = [0.0] * len(samples) if log_probs is None else log_probs.tolist()
        for sample, token, log_prob in zip(samples, tokens.tolist(), floats, strict=True):
            sample.push(token, log_prob)
        if self._on_draw:
            self._on_draw(samples, [row_of[sample] for sample in samples], vectors)

    def _burst(self, executor: Executor, static: StaticSteps, column: int, steps: int) -> None:
        members, starts = [row[0] for row in self._rows], self._starts(column)
        row_of = {member: row for row, member in enumerate(members)}
        # A contrast row draws from the same logits with the same numbers as its sample, and so gets the same tokens.
        drawers = [member if isinstance(member, Sample) else member.sample for member in members]
        rows = [
            (sample.tokens[-1], start, row_of[sample], row_of[sample.contrast or sample])
            for sample, start in zip(drawers, starts, strict=True)
        ]
        quantiles = torch.tensor([sample.next_quantiles(steps) for sample in drawers]).T
        token_map = self._token_map(executor, torch.ones(len(members), 1, dtype=torch.bool))
        keys = torch.arange(static.kind.shape[1]) - torch.tensor(starts).unsqueeze(1)
        key_bias = executor.key_bias(token_map.owners.expand_as(keys), keys)
        self._reading.expect(None)
        with executor.holding(replace(token_map, positions=token_map.positions + 2**30)):  # where no hook applies
            tokens, log_probs, vectors = static.run(rows, column, quantiles, key_bias)
        for step in range(steps):
            samples = self.samples
            for sample in samples:
                sample.push(tokens[step][row_of[sample]], log_probs[step][row_of[sample]])
            if self._on_draw:
                by_site = dict(zip(self._reading.sites, vectors[step], strict=True)) if vectors else {}
                self._on_draw(samples, [row_of[sample] for sample in samples], by_site)

    def _regroup(self) -> None:
        """Split and drop rows. A row stays in its place where it can, so few are copied."""
        if not self._regroups or not isinstance(self._cache, KVCache):
            self._rows = self._rows if self.samples else []
            return
        branches: dict[tuple[int, Hashable], Row] = defaultdict(list)
        for number, row in enumerate(self._rows):
            for member in row:
                if not member.finish:  # a burst cannot split a row, so there each member gets its own at once
                    branches[number, member if self._static else member.tokens[-1]].append(member)
        placed: dict[int, Row] = {}
        moving = []
        for (number, _), branch in branches.items():
            if number < len(branches) and number not in placed:
                placed[number] = branch
            else:
                moving.append((number, branch))
        free = [number for number in range(len(branches)) if number not in placed]
        if moving:
            self._cache.copy_rows(torch.tensor([number for number, _ in moving]), torch.tensor(free), self._column)
            placed |= {number: branch for number, (_, branch) in zip(free, moving, strict=True)}
        self._rows = [placed[number] for number in range(len(branches))]
