"""Training an oracle on questions."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from .. import processes
from ..errors import ParascopeError, require_positive
from ..files.hashing import digest
from ..hooks.interventions import Hook
from ..scope import Scope
from .adapter import Adapter
from .answers import end_of_turn
from .asking import Oracle
from .config import LAYOUT, Combination, InjectionName, OracleConfig, Order, standard_layers
from .injection import Query
from .jobs import training_job
from .questions import Question, TargetVectors
from .trainer import Example, Training, batches_by_length, train

# The most numbers of the target's vectors that are held at once.
_BLOCK = 2**29
_MUCH_DATA = 100_000


@dataclass(frozen=True)
class Lora:
    """The size of an adapter, which is on every linear layer but the unembedding.

    Args:
        rank: Its rank. Its alpha is twice that.
        dropout: The share of its inputs that training drops.
    """

    rank: int = 64
    dropout: float = 0.05

    def __post_init__(self) -> None:
        require_positive(rank=self.rank)
        if not 0 <= self.dropout < 1:
            raise ParascopeError(f"dropout must be from 0 to below 1, not {self.dropout}.")


def default_lr(examples: int, injection: InjectionName) -> float:
    """The authors' rate suits the released format on their million examples. With few, it learns nothing."""
    if injection == "own-layer":
        return 3e-4
    return 1e-5 if examples >= _MUCH_DATA else 5e-4


def default_injection(folder: str | Path, order: Order = "layer") -> InjectionName:
    """That of the run in the folder, so that it resumes. A new run gets own-layer, unless it has slots to order."""
    job = Path(folder) / LAYOUT.manifest
    if LAYOUT.format.wrote(job) and any((Path(folder) / name).exists() for name in LAYOUT.work or ()):
        return LAYOUT.format.load_manifest(job).get("injection", "released")
    return "own-layer" if order == "layer" else "released"


def fits_in_memory(questions: Sequence[Question], vectors: TargetVectors) -> bool:
    return _count_places(questions) * len(vectors.layers) * vectors.target.model.cfg.d_model <= _BLOCK


def _count_places(questions: Sequence[Question]) -> int:
    return len({(question.target, position) for question in questions for position in question.positions})


def train_oracle(
    scope: Scope,
    questions: Sequence[Question],
    folder: str | Path,
    *,
    injection: InjectionName | None = None,
    layers: int | Sequence[int] | None = None,
    order: Order = "layer",
    placeholder: str = " ?",
    lora: Lora | None = None,
    training: Training | None = None,
    vectors: TargetVectors | None = None,
) -> Oracle:
    """Train an oracle for questions.

    Args:
        scope: The model, which is both the target and the oracle's base.
        questions: From `training_questions` and `written_questions`.
        folder: Where it is saved. There a stopped run resumes, and a finished one is loaded.
        injection: "own-layer" or "released". By default that of the run in `folder`, and own-layer for a new one.
        layers: How many to read at the standard depths, or their indices. By default all, or six if released.
        order: Whether the released format's slots go "layer" by layer, or "position" by position.
        placeholder: The text that marks a slot.
        lora: The adapter's size.
        training: The optimiser's settings. The batch size is 16 by default, and the learning rate 3e-4; for the
            released format it is 5e-4, or 1e-5 from 100,000 examples up.
        vectors: Lets several oracles share one run of the target.
    """
    folder, lora, injection = Path(folder), lora or Lora(), injection or default_injection(folder, order)
    training = (training or Training()).with_defaults(rate=default_lr(len(questions), injection))
    if layers is None:
        layers = scope.n_layers if injection == "own-layer" else 6
    combinations = standard_layers(scope.n_layers, layers) if isinstance(layers, int) else (tuple(layers),)
    prompt = {"special_token": placeholder, "injection": injection, "order": order, "yes_no_instruction": ""}
    config = OracleConfig(combinations, scope.identity.name, **prompt)  # type: ignore[arg-type]
    adapter = Adapter.create(scope, lora.rank, 2 * lora.rank, lora.dropout, training.seed)
    training_set = _TrainingSet(Oracle(scope, config, adapter), questions, training, vectors)
    job = {"layers": combinations, "order": order, "placeholder": placeholder} | asdict(lora) | asdict(training)
    job["questions"] = digest([digest(vars(question)) for question in questions])[:16]
    if injection != "released":  # a job that names none is of the released format
        job["injection"] = injection
    with training_job(folder, LAYOUT, scope, job) as checkpoint:
        if checkpoint is None:
            return Oracle.load(scope, folder)
        record = training_set.train(adapter, checkpoint) | {
            "examples": dict(Counter(question.task for question in questions)),
            "texts": sorted({question.key for question in questions} - {""}),
        }
        oracle = Oracle(scope, replace(config, model=scope.identity, record=record), adapter)
        oracle.save(folder)
    return oracle


class _TrainingSet:
    """The questions as examples, in blocks of texts whose vectors fit in memory together."""

    def __init__(
        self, oracle: Oracle, questions: Sequence[Question], training: Training, vectors: TargetVectors | None
    ) -> None:
        self._oracle, self._questions, self._training = oracle, questions, training
        combinations, rng = oracle.config.act_layer_combinations, random.Random(training.seed)
        # Questions about the same positions of one text have the same source, and get the same layers.
        sources: dict[Hashable, int] = {}
        self._sources = [sources.setdefault((asked.target, asked.positions), len(sources)) for asked in questions]
        self._layers: list[Combination] = [rng.choice(combinations) for _ in sources]
        self._owns_vectors = vectors is None
        self._vectors = vectors or TargetVectors(oracle.target, chain.from_iterable(combinations))
        ending, tokens = end_of_turn(oracle.target), oracle.injection.tokens
        self._examples = [
            Example(tokens(self._layers[source], len(question.positions), question.text), [*question.answer, ending])
            for question, source in zip(questions, self._sources, strict=True)
        ]
        self._blocks = [block for _ in range(training.epochs) for block in self._plan_blocks(rng)]
        self._block_of = {id(batch): block for block in self._blocks for batch in block}
        self._filled: list[list[int]] | None = None

    def train(self, adapter: Adapter, checkpoint: Path) -> dict[str, Any]:
        return train(
            adapter,
            self._examples,
            self._hooks,
            self._training,
            checkpoint=checkpoint,
            batches=[batch for block in self._blocks for batch in block],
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
        assert self._training.batch_size
        self._is_one_block = len(blocks) == 1
        return [batches_by_length(self._examples, groups, self._training.batch_size, rng) for groups in blocks]

    def _fill(self, batch: list[int]) -> None:
        if (block := self._block_of[id(batch)]) is self._filled:
            return
        if self._owns_vectors and not self._is_one_block:
            self._vectors.clear()
        needed = [self._questions[index] for batch in block for index in processes.share(batch)]
        with processes.alone():
            self._vectors.fill(needed)
        self._filled = block

    def _hooks(self, indices: list[int]) -> list[Hook]:
        queries = []
        for index in indices:
            question, source = self._questions[index], self._sources[index]
            layers = self._layers[source]
            queries.append(Query(self._vectors.of(question, layers), layers, question.text))
        return self._oracle.injection.hooks(queries)
