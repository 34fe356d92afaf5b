"""Training an oracle on questions."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from .. import processes
from ..errors import ParascopeError, require_positive
from ..files.hashing import digest
from ..hooks.interventions import Inject
from ..scope import Scope
from .adapter import Adapter
from .asking import Oracle, end_of_turn
from .config import LAYOUT, Combination, OracleConfig, Order, standard_layers
from .injection import Query, numbered
from .jobs import training_job
from .questions import Question, TargetVectors
from .trainer import Example, Training, batches_by_length, train

# The most numbers of the target's vectors that are held at once.
_BLOCK = 2**29
_MUCH_DATA = 100_000


@dataclass(frozen=True)
class Lora:
    rank: int = 64
    dropout: float = 0.05

    def __post_init__(self) -> None:
        require_positive(rank=self.rank)
        if not 0 <= self.dropout < 1:
            raise ParascopeError(f"dropout must be from 0 to below 1, not {self.dropout}.")


def usual_rate(examples: int) -> float:
    """The authors' rate suits their million examples. With few, an oracle learns nothing at that rate."""
    return 1e-5 if examples >= _MUCH_DATA else 5e-4


def fits_in_memory(questions: Sequence[Question], vectors: TargetVectors) -> bool:
    return _count_places(questions) * len(vectors.layers) * vectors.target.model.cfg.d_model <= _BLOCK


def _count_places(questions: Sequence[Question]) -> int:
    return len({(own.target, position) for own in questions for position in own.positions})


def train_oracle(
    scope: Scope,
    questions: Sequence[Question],
    folder: str | Path,
    *,
    layers: int | Sequence[int] = 6,
    order: Order = "layer",
    placeholder: str = " ?",
    lora: Lora | None = None,
    training: Training | None = None,
    vectors: TargetVectors | None = None,
) -> Oracle:
    """Train into `folder`, where a stopped run resumes and a finished one is loaded.

    `layers` is how many to read at the standard depths, or their indices. `vectors` lets several oracles share
    one run of the target.
    """
    folder, lora = Path(folder), lora or Lora()
    training = (training or Training()).with_defaults(rate=usual_rate(len(questions)))
    combinations = standard_layers(scope.n_layers, layers) if isinstance(layers, int) else (tuple(layers),)
    config = OracleConfig(
        combinations, scope.identity.name, special_token=placeholder, order=order, yes_no_instruction=""
    )
    adapter = Adapter.create(scope, lora.rank, 2 * lora.rank, lora.dropout, training.seed)
    lessons = _Lessons(Oracle(adapter, config, scope), questions, training, vectors)
    job = {"layers": combinations, "order": order, "placeholder": placeholder}
    job |= {"questions": digest([digest(vars(own)) for own in questions])[:16]} | asdict(lora) | asdict(training)
    with training_job(folder, LAYOUT, scope, job) as checkpoint:
        if checkpoint is None:
            return Oracle.load(scope, folder)
        record = lessons.teach(checkpoint) | {
            "examples": dict(Counter(own.task for own in questions)),
            "texts": sorted({own.key for own in questions} - {""}),
        }
        oracle = Oracle(adapter, replace(config, model=scope.identity, record=record), scope)
        oracle.save(folder)
    return oracle


class _Lessons:
    """The questions as examples, in blocks of texts whose vectors fit in memory together."""

    def __init__(
        self, oracle: Oracle, questions: Sequence[Question], training: Training, vectors: TargetVectors | None
    ) -> None:
        self._oracle, self._questions, self._training = oracle, questions, training
        combinations, rng = oracle.config.act_layer_combinations, random.Random(training.seed)
        self._sources = numbered([(own.target, own.positions) for own in questions])
        self._layers: list[Combination] = [rng.choice(combinations) for _ in set(self._sources)]
        self._owns_vectors = vectors is None
        self._vectors = vectors or TargetVectors(oracle.target, (layer for own in combinations for layer in own))
        ending, tokens = end_of_turn(oracle.adapter.scope), oracle.prompter.tokens
        self._examples = [
            Example(tokens(self._layers[source], len(own.positions), own.text), [*own.answer, ending])
            for own, source in zip(questions, self._sources, strict=True)
        ]
        self._blocks = [block for _ in range(training.epochs) for block in self._plan_blocks(rng)]
        self._block_of = {id(batch): block for block in self._blocks for batch in block}
        self._filled: list[list[int]] | None = None

    def teach(self, checkpoint: Path) -> dict[str, Any]:
        batches = [batch for block in self._blocks for batch in block]
        return train(
            self._oracle.adapter,
            self._examples,
            self._injections,
            self._training,
            checkpoint=checkpoint,
            batches=batches,
            before=self._fill,
            # Learning the answers' form gives large gradients for some steps. At the usual 0.999, Adam remembers
            # those for a thousand, and a short run ends before its steps have grown again.
            beta2=0.999 if len(self._examples) >= _MUCH_DATA else 0.9,
        )

    def _plan_blocks(self, rng: random.Random) -> list[list[list[int]]]:
        by_text = defaultdict[Hashable, dict[int, list[int]]](lambda: defaultdict(list))
        for index, question in enumerate(self._questions):
            texts, group = question.bundle or (question.target, self._sources[index])
            by_text[texts][group].append(index)
        width = len(self._vectors.layers) * self._oracle.target.model.cfg.d_model
        blocks: list[list[list[int]]] = [[]]
        held = 0
        for groups in rng.sample(list(by_text.values()), len(by_text)):
            if held > _BLOCK:
                blocks, held = [*blocks, []], 0
            held += width * _count_places([self._questions[index] for group in groups.values() for index in group])
            blocks[-1] += groups.values()
        self._is_one_block = len(blocks) == 1
        return [batches_by_length(self._examples, groups, self._training.batch_size, rng) for groups in blocks]

    def _fill(self, batch: list[int]) -> None:
        if (block := self._block_of[id(batch)]) is self._filled:
            return
        if self._owns_vectors and not self._is_one_block:
            self._vectors.clear()
        own = [self._questions[index] for batch in block for index in processes.share(batch)]
        with processes.alone():
            self._vectors.fill(own)
        self._filled = block

    def _injections(self, indices: list[int]) -> list[Inject]:
        queries = []
        for index in indices:
            question, source = self._questions[index], self._sources[index]
            layers = self._layers[source]
            queries.append(Query(self._vectors.of(question, layers), layers, question.text, source))
        return [self._oracle.prompter.injection(queries)]
