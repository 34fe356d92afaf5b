"""Questions about positions of a target text, for the three training tasks."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import einops
from jaxtyping import Float
from torch import Tensor

from ..errors import ParascopeError, require_positive
from ..hooks.positions import EachToken
from ..scope import Scope
from ..text.codec import Codec
from .config import Combination, sites_of
from .tasks import YES_NO, Item, Task, asks_label, keys_of_test_texts, text_key, wording

PARAPHRASES = 3
_PASSAGE_TOKENS = 512


@dataclass(frozen=True)
class Question:
    task: str
    target: tuple[int, ...]
    """The tokens that the target model reads."""
    positions: tuple[int, ...]
    text: str
    answer: tuple[int, ...]
    key: str = ""
    """Of the target's text, so that an evaluation can leave out what was trained on."""
    bundle: tuple[str, int] | None = None
    """Questions with the same bundle are trained on together. Its first part names their texts."""


@dataclass(frozen=True)
class Drill:
    """How a classification text becomes questions."""

    resamples: int = 1
    """Ns: how often each question's positions are drawn."""
    window: int = 50
    """The most positions that one question is about."""
    offsets: tuple[int, ...] = (1, 2, 3, 4, 5)
    """How far from the end of the templated text they may end; 1 is its last token."""
    naming: bool = True
    """Whether the third question asks for the label itself. No label makes Yes likelier than No, so yes/no questions
    alone give an untrained oracle no gradient to start on, and on little data it stays at chance."""

    def __post_init__(self) -> None:
        require_positive(resamples=self.resamples, window=self.window, offsets=min(self.offsets, default=0))


def training_questions(
    codec: Codec,
    tasks: Sequence[Task] = (),
    passages: Sequence[str] = (),
    instructions: Sequence[dict[str, str]] = (),
    *,
    texts: int = 6000,
    drill: Drill | None = None,
    per_passage: int = 4,
    seed: int = 0,
) -> list[Question]:
    """Classification on up to `texts` of each task, context prediction on `passages`, and QA on `instructions`."""
    require_positive(texts=texts, per_passage=per_passage)
    drill = drill or Drill()
    tested, questions = keys_of_test_texts(tasks), list[Question]()
    for task in tasks:
        rng, labels = task.rng(seed), task.labels
        rows = [] if task.held_out else [item for item in task.training_rows(rng) if text_key(item.text) not in tested]
        for items in _contrasts(rows[:texts]):
            questions += _classification(codec, task, labels, items, drill, rng)
    rng = random.Random(seed)
    for passage in (own for own in passages if text_key(own) not in tested):
        questions += _context_prediction(codec, passage, per_passage, drill.window, rng)
    questions += [_about_instruction(codec, row, rng) for row in instructions if text_key(row["prompt"]) not in tested]
    if not questions:
        raise ParascopeError("There is nothing to train on. Give a task that has training rows and is not held out.")
    return questions


def as_user_turn(codec: Codec, text: str) -> tuple[int, ...]:
    return tuple(codec.encode_chat(text, reply=False, literal=True))


def window_before(end: int, size: int) -> tuple[int, ...]:
    return tuple(range(max(0, end - size), end))


def other_label(labels: Sequence[str], label: str, rng: random.Random) -> str:
    return rng.choice([own for own in labels if own != label])


def _contrasts(items: Sequence[Item]) -> Iterator[list[Item]]:
    """The items in twos with different labels, and alone where no partner is left."""
    waiting: list[Item] = []
    for item in items:
        if waiting and waiting[-1].label != item.label:
            yield [waiting.pop(), item]
        else:
            waiting.append(item)
    yield from ([item] for item in waiting)


def _classification(
    codec: Codec, task: Task, labels: Sequence[str], items: Sequence[Item], drill: Drill, rng: random.Random
) -> Iterator[Question]:
    """For each text, two questions with opposite answers on one token, and a third on a window.

    Both texts get the same questions in the same batch. What the wording adds to the gradient then cancels, and the
    small difference between their vectors is left.
    """
    first, wordings = items[0], rng.sample(range(12), 12)
    both = [first.label, items[1].label if items[1:] else other_label(labels, first.label, rng)]
    asked = [*rng.sample(both, 2), rng.choice(both)]
    places = [
        [(rng.choice(drill.offsets), size) for size in (1, rng.randint(1, drill.window))]
        for _ in range(drill.resamples)
    ]
    for item in items:
        target, templates = as_user_turn(codec, item.text), task.templates(item)
        order = list(dict.fromkeys(number % len(templates) for number in wordings)) * PARAPHRASES
        worded = [task.question(templates[n], item, label) for n, label in zip(order, asked, strict=False)]
        pairs = [(text, YES_NO[not is_yes]) for text, is_yes in worded]
        if drill.naming and asks_label(templates[0]) and not item.argument:
            pairs[-1] = (task.fill(wording()["naming"], item, item.label), item.label)
        for number, drawn in enumerate(places):
            token, span = (window_before(max(1, len(target) + 1 - offset), size) for offset, size in drawn)
            for (text, answer), positions in zip(
                pairs, (token, token, span if drill.window > 1 else token), strict=True
            ):
                said, bundle = tuple(codec.encode_literal(answer)), (task.name + text_key(first.text), number)
                yield Question(task.name, target, positions, text, said, text_key(item.text), bundle)


def _context_prediction(codec: Codec, passage: str, count: int, window: int, rng: random.Random) -> Iterator[Question]:
    start = codec.encode("")
    target = tuple(start + codec.encode_literal(passage[: 16 * _PASSAGE_TOKENS]))[:_PASSAGE_TOKENS]
    first = max(1, len(start))  # the first position's vector is much the same in every text
    for _ in range(count if len(target) - first >= 2 else 0):
        size = rng.choice([1, rng.randint(1, min(window, len(target) - first - 1))])
        told, side = rng.randint(1, min(window, len(target) - first - size)), rng.choice(["before", "after"])
        left = rng.randint(first, len(target) - size - told)
        read, said = (left + told, left) if side == "before" else (left, left + size)
        text = rng.choice(wording()["context"][side]).format(count=told)
        yield Question("context", target, window_before(read + size, size), text, target[said : said + told])


def _about_instruction(codec: Codec, row: dict[str, str], rng: random.Random) -> Question:
    later = [{"role": "user", "content": row["prompt"]}]
    later += [{"role": "assistant", "content": row["reply"]}] if row.get("reply") else []
    if not codec.takes_system_prompt:
        raise ParascopeError("This model's chat template takes no system prompt. Train without system-prompt QA.")
    target, other = (
        codec.encode_chat([{"role": "system", "content": system}, *later], reply=len(later) == 1, literal=True)
        for system in (row["system"], row["system"] + " 0")
    )
    after = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(target[::-1], other[::-1], strict=False)))
    positions = window_before(len(target), rng.choice([after, min(after, rng.randint(1, 3))]))
    return Question(
        "system prompt", tuple(target), positions, row["question"], tuple(codec.encode_literal(row["answer"]))
    )


class TargetVectors:
    def __init__(self, target: Scope, layers: Iterable[int]) -> None:
        self.target, self.layers = target, sorted(set(layers))
        self._held: dict[tuple[int, ...], dict[int, Float[Tensor, "layer d_model"]]] = defaultdict(dict)

    def fill(self, questions: Iterable[Question], progress: bool = True) -> None:
        """Capture what these questions need and is not held yet."""
        missing = defaultdict[tuple[int, ...], set[int]](set)
        for question in questions:
            if lacking := set(question.positions) - self._held[question.target].keys():
                missing[question.target] |= lacking
        if not missing:
            return
        scope, wanted = self.target, [sorted(own) for own in missing.values()]
        vectors = iter(
            scope.capture(list(missing), sites_of(self.layers), at=EachToken(wanted), progress=progress).values
        )
        for target, positions in zip(missing, wanted, strict=True):
            self._held[target] |= {position: next(vectors) for position in positions}

    def of(self, question: Question, layers: Combination | Sequence[int]) -> Float[Tensor, "layer position d_model"]:
        held = self._held[question.target]
        every = einops.rearrange([held[own] for own in question.positions], "position layer d -> layer position d")
        return every[[self.layers.index(layer) for layer in layers]]

    def clear(self) -> None:
        self._held.clear()
