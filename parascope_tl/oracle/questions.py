"""Questions about positions of a target text, as an oracle is trained on them, and the vectors that they need."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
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
    """One training example.

    Args:
        task: The name that it is counted under.
        target: The tokens that the target model reads.
        positions: Those of them whose vectors the oracle gets.
        text: The question.
        answer: The tokens of the answer.
        key: A hash of the target's text, so that an evaluation can leave out what was trained on.
        bundle: Questions with the same bundle are trained on together. Its first part names their texts.
    """

    task: str
    target: tuple[int, ...]
    positions: tuple[int, ...]
    text: str
    answer: tuple[int, ...]
    key: str = ""
    bundle: tuple[str, int] | None = None


@dataclass(frozen=True)
class Drill:
    """How a classification text becomes questions.

    Args:
        resamples: Ns, which is how often each question's positions are drawn.
        window: The most positions that one question is about.
        offsets: How far from the end of the templated text they may end; 1 is its last token.
        naming: Whether the third question asks for the label itself. No label makes Yes likelier than No, so in the
            released format yes/no questions alone give no gradient to start on.
    """

    resamples: int = 1
    window: int = 50
    offsets: tuple[int, ...] = (1, 2, 3, 4, 5)
    naming: bool = True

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
    varied: bool = False,
    seed: int = 0,
) -> list[Question]:
    """Questions for classification, context prediction and system-prompt QA. None is about a task's test text.

    Args:
        codec: `scope.codec`.
        tasks: For classification. Those that are held out give no questions.
        passages: Texts for context prediction.
        instructions: Rows of system-prompt QA, as `load_instructions` gives them.
        texts: The most texts of each task. Each gives three questions, times Ns.
        drill: How a classification text becomes questions.
        per_passage: How many questions each passage gives.
        varied: Also use many general wordings, and synonyms of the labels.
        seed: Seeds the choice of texts, wordings and positions.
    """
    require_positive(texts=texts, per_passage=per_passage)
    drill = drill or Drill()
    tested, questions = keys_of_test_texts(tasks), list[Question]()
    for task in tasks:
        rng = task.rng(seed)
        rows = [] if task.held_out else [item for item in task.training_rows(rng) if text_key(item.text) not in tested]
        for items in _contrasts(rows[:texts]):
            questions += _classification(codec, task, items, drill, rng, varied)
    rng = random.Random(seed)
    for passage in (text for text in passages if text_key(text) not in tested):
        questions += _context_prediction(codec, passage, per_passage, drill.window, rng)
    questions += [_about_instruction(codec, row, rng) for row in instructions if text_key(row["prompt"]) not in tested]
    if not questions:
        raise ParascopeError("There is nothing to train on. Give a task that has training rows and is not held out.")
    return questions


class TargetVectors:
    """The target's vectors for many questions. Each text is run once, however many questions it has."""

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
        wanted = [sorted(positions) for positions in missing.values()]
        acts = self.target.capture(list(missing), sites_of(self.layers), at=EachToken(wanted), progress=progress)
        vectors = iter(acts.values)
        for target, positions in zip(missing, wanted, strict=True):
            self._held[target] |= {position: next(vectors) for position in positions}

    def of(self, question: Question, layers: Combination | Sequence[int]) -> Float[Tensor, "layer position d_model"]:
        held = [self._held[question.target][position] for position in question.positions]
        every = einops.rearrange(held, "position layer d -> layer position d")
        return every[[self.layers.index(layer) for layer in layers]]

    def clear(self) -> None:
        self._held.clear()


def as_user_turn(codec: Codec, text: str) -> tuple[int, ...]:
    """The ids of a text as a user's whole turn or, for a model with no chat template, as a document.

    Args:
        codec: `scope.codec`.
        text: Any special token that it spells stays text.
    """
    if codec.tokenizer.chat_template:
        return tuple(codec.encode_chat(text, reply=False, literal=True))
    return (codec.start, *codec.encode_after([codec.start], text, literal=True))


def turn_ending_length(codec: Codec) -> int:
    """How many tokens `as_user_turn` puts after the text."""
    return len(codec.user_ending) if codec.tokenizer.chat_template else 0


def at_the_end(codec: Codec, text: str, window: int = 1, question: str = "", task: str = "") -> Question:
    """A question on the text's last tokens, before those that close the turn."""
    target = as_user_turn(codec, text)
    return Question(task, target, window_before(len(target) - turn_ending_length(codec), window), question, ())


def window_before(end: int, size: int) -> tuple[int, ...]:
    return tuple(range(max(0, end - size), end))


def other_label(labels: Sequence[str], label: str, rng: random.Random) -> str:
    return rng.choice([other for other in labels if other != label])


def _contrasts(items: Sequence[Item]) -> Iterator[list[Item]]:
    """The items in twos with different labels, and alone where no partner is left."""
    waiting: list[Item] = []
    for item in items:
        if waiting and waiting[-1].label != item.label:
            yield [waiting.pop(), item]
        else:
            waiting.append(item)
    yield from ([item] for item in waiting)


@lru_cache(2**12)
def answer_tokens(codec: Codec, text: str) -> tuple[int, ...]:
    """The ids of a text that opens the assistant's turn."""
    return tuple(codec.encode_after(codec.encode_chat("Why"), text, literal=True))


def draw_places(drill: Drill, rng: random.Random) -> list[list[tuple[int, int]]]:
    """Ns times, the offset and size of one token and of one window."""
    return [
        [(rng.choice(drill.offsets), size) for size in (1, rng.randint(1, drill.window))]
        for _ in range(drill.resamples)
    ]


def positions_at(target: Sequence[int], offset: int, size: int) -> tuple[int, ...]:
    return window_before(max(1, len(target) + 1 - offset), size)


def _classification(
    codec: Codec, task: Task, items: Sequence[Item], drill: Drill, rng: random.Random, varied: bool
) -> Iterator[Question]:
    """For each text, two questions with opposite answers on one token, and a third on a window.

    Both texts get the same questions in the same batch. What the wording adds to the gradient then cancels, and the
    small difference between their vectors is left.
    """
    first, wordings = items[0], rng.sample(range(12), 12)
    both = [first.label, items[1].label if items[1:] else other_label(task.labels, first.label, rng)]
    asked = [*rng.sample(both, 2), rng.choice(both)]
    places = draw_places(drill, rng)
    general = [_general_wording(label, rng) if varied and rng.random() < 0.5 else "" for label in asked]
    for item in items:
        target, templates = as_user_turn(codec, item.text), task.templates(item)
        order = list(dict.fromkeys(number % len(templates) for number in wordings)) * PARAPHRASES
        worded = [task.question(templates[n], item, label) for n, label in zip(order, asked, strict=False)]
        pairs = [(text, YES_NO[not is_yes]) for text, is_yes in worded]
        if asks_label(templates[0]) and not item.argument:
            if not item.question:
                pairs = [(other or text, answer) for other, (text, answer) in zip(general, pairs, strict=True)]
            if drill.naming:
                pairs[-1] = (task.fill(wording()["naming"], item, item.label), item.label)
        for number, drawn in enumerate(places):
            token, span = (positions_at(target, *place) for place in drawn)
            bundle = (task.name + text_key(first.text), number)
            for (text, answer), at in zip(pairs, (token, token, span if drill.window > 1 else token), strict=True):
                yield Question(task.name, target, at, text, answer_tokens(codec, answer), text_key(item.text), bundle)


def _general_wording(label: str, rng: random.Random) -> str:
    varied = wording()["varied"]
    return rng.choice(varied["labelled"]).format(label=rng.choice(varied["synonyms"].get(label, [label])))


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
    return Question("system prompt", tuple(target), positions, row["question"], answer_tokens(codec, row["answer"]))
