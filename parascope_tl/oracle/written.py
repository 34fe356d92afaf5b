"""Training questions that need no data, about sentences that the model writes itself."""

import random
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ..errors import require_positive
from ..files.cache import Cache
from ..scope import Scope
from ..text.codec import Codec
from .questions import (
    Drill,
    Question,
    answer_tokens,
    as_user_turn,
    contrasts,
    draw_places,
    positions_at,
    turn_ending_length,
)
from .tasks import YES_NO, Item, text_key, wording

WRITTEN_SENTENCES = 400
_WRITTEN_TASKS = {"labelled": "written style", "kind": "written kind"}
_SENTENCE_TOKENS = 32
_NEIGHBOURS = 3


def written_questions(
    scope: Scope,
    sentences: int = WRITTEN_SENTENCES,
    *,
    drill: Drill | None = None,
    seed: int = 0,
    cache: str | Path | None = None,
) -> list[Question]:
    """Questions about sentences that the model writes itself, in fifty styles and kinds. They need no data.

    Each sentence is asked about twice for what was requested, twice for a word that it may hold, and once for the
    tokens beside a position. So many different questions teach an oracle to answer new ones.

    Args:
        scope: The model.
        sentences: How many it writes. Each gives about five questions, times Ns.
        drill: Where the questions' positions lie.
        seed: Seeds the writing and the questions.
        cache: A folder that keeps the sentences, so that a resumed run has the very same.
    """
    require_positive(sentences=sentences)
    drill, rng, parts = drill or Drill(), random.Random(f"{seed} written"), wording()["written"]
    families = [rng.choice(list(_WRITTEN_TASKS)) for _ in range(sentences)]
    labels = [rng.choice(parts["labels"][family]) for family in families]
    requests = [
        parts[family].format(subject=rng.choice(parts["subjects"]), label=label)
        for family, label in zip(families, labels, strict=True)
    ]
    write = partial(_write_sentences, scope, requests, seed)
    texts = Cache(cache).fetch([scope, requests, seed], write) if cache else write()
    questions = list[Question]()
    for family in _WRITTEN_TASKS:
        rows = zip(texts, labels, families, strict=True)
        for pair in contrasts([Item(text, label) for text, label, its_family in rows if text and its_family == family]):
            questions += _about_written(scope.codec, family, pair, drill, rng) if len(pair) == 2 else ()
    return questions


def _write_sentences(scope: Scope, requests: Sequence[str], seed: int) -> list[str]:
    prompts = [scope.codec.encode_chat(request) for request in requests]
    replies = scope.generate(prompts, temperature=0.8, max_tokens=_SENTENCE_TOKENS, stop="sentence", seed=seed)
    return [reply.text.strip().strip('"') for reply in replies]


def _about_written(
    codec: Codec, family: str, pair: Sequence[Item], drill: Drill, rng: random.Random
) -> Iterator[Question]:
    """As in classification, both sentences get the same questions, and each question is true of one of them."""
    varied, words = wording()["varied"], [re.findall(r"\w{4,}", item.text.casefold()) for item in pair]
    # The longer of two words is seldom a function word.
    distinct = [[word for word in mine if word not in theirs] for mine, theirs in (words, words[::-1])]
    asked = [(_WRITTEN_TASKS[family], rng.choice(varied[family]), item.label, item) for item in pair]
    asked += [
        ("written word", rng.choice(varied["word"]), max(rng.choices(choices, k=2), key=len), item)
        for item, choices in zip(pair, distinct, strict=True)
        if choices
    ]
    for number, (token, span) in enumerate(draw_places(drill, rng)):
        for item in pair:
            target, bundle = as_user_turn(codec, item.text), (text_key(pair[0].text), number)
            for task, template, label, true_of in asked:
                at = positions_at(target, *(span if task == "written word" else token))
                answer = answer_tokens(codec, YES_NO[true_of is not item])
                yield Question(task, target, at, template.format(label=label), answer, text_key(item.text), bundle)
            yield from _about_neighbours(codec, item.text, bundle, rng)


def _about_neighbours(codec: Codec, text: str, bundle: tuple[str, int], rng: random.Random) -> Iterator[Question]:
    target = as_user_turn(codec, text)
    end = len(target) - turn_ending_length(codec)
    first = end - len(codec.encode_literal(text))
    if end - first > 2 * _NEIGHBOURS:
        position, side = rng.randrange(first + _NEIGHBOURS, end - _NEIGHBOURS), rng.choice(["before", "after"])
        start = position + 1 - _NEIGHBOURS * (side == "before")
        said, question = target[start : start + _NEIGHBOURS], rng.choice(wording()["varied"][side])
        yield Question("written context", target, (position,), question, said, text_key(text), bundle)
