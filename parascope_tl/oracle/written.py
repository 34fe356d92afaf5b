"""Training questions that need no data, about sentences that the model writes itself.

The untrained oracle can name what it reads far better than it can say Yes or No to that name. So its own names are
the labels here, and the training carries them over to yes/no questions.
"""

import random
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from tqdm.auto import tqdm

from ..errors import require_positive
from ..files.cache import Cache
from ..hardware import bar_options
from ..scope import Scope
from ..text.codec import Codec
from .answers import with_opening
from .asking import Oracle
from .injection import Query
from .questions import (
    Drill,
    Question,
    TargetVectors,
    answer_tokens,
    as_user_turn,
    at_the_end,
    draw_places,
    positions_at,
    turn_ending_length,
)
from .tasks import YES_NO, text_key, wording

WRITTEN_SENTENCES = 400
_SENTENCE_TOKENS = 32
_NEIGHBOURS = 3
_ASPECTS_A_PAIR = 3
_PAIRS_AT_ONCE = 64
_LIKELIEST = 10
_WORD, _STEM_LETTERS = r"[^\W\d_]{4,}", 5
# In nats. A label must be twenty times as likely for its own sentence as for the other of the pair.
_MARGIN = 3.0

Pair = tuple[str, str]
Label = tuple[str, str, int]
"""An aspect, a word for it, and which sentence of a pair that is true of."""


def written_questions(
    scope: Scope,
    sentences: int = WRITTEN_SENTENCES,
    *,
    drill: Drill | None = None,
    avoid: Collection[str] = (),
    seed: int = 0,
    cache: str | Path | None = None,
) -> list[Question]:
    """Questions about sentences that the model writes itself, and labels as the untrained oracle. They need no data.

    Each sentence gets yes/no questions on its tone, kind, field and the like, and one for the tokens beside a
    position. So many different questions teach an oracle to answer new ones.

    Args:
        scope: The model.
        sentences: How many it writes. Each gives up to seven questions, times Ns.
        drill: Where the questions' positions lie.
        avoid: Labels, such as those of the held-out tasks. No word that starts like one of theirs is asked about.
        seed: Seeds the writing and the questions.
        cache: A folder that keeps the sentences and labels, so that a resumed run has the very same.
    """
    require_positive(sentences=sentences)
    avoided = tuple(sorted({word[:_STEM_LETTERS] for word in re.findall(_WORD, " ".join(avoid).casefold())}))
    make = partial(_labelled_pairs, scope, sentences, avoided, seed)
    pairs = Cache(cache).fetch([scope, sentences, avoided, seed, wording()["written"]], make) if cache else make()
    drill, rng = drill or Drill(), random.Random(f"{seed} questions")
    return [question for pair, labels in pairs for question in _about_pair(scope.codec, pair, labels, drill, rng)]


def _labelled_pairs(
    scope: Scope, sentences: int, avoided: tuple[str, ...], seed: int
) -> list[tuple[Pair, list[Label]]]:
    rng = random.Random(f"{seed} written")
    texts = _write_sentences(scope, sentences, rng, seed)
    pairs, labels = list(zip(texts[::2], texts[1::2], strict=False)), list[list[Label]]()
    for start in tqdm(range(0, len(pairs), _PAIRS_AT_ONCE), desc="labelling", **bar_options(True)):
        labels += _label(Oracle.untrained(scope), pairs[start : start + _PAIRS_AT_ONCE], avoided, rng)
    return list(zip(pairs, labels, strict=True))


def _write_sentences(scope: Scope, count: int, rng: random.Random, seed: int) -> list[str]:
    parts = wording()["written"]
    requests = [
        parts[family].format(subject=rng.choice(parts["subjects"]), label=rng.choice(parts["labels"][family]))
        for family in rng.choices(list(parts["labels"]), k=count)
    ]
    prompts = [scope.codec.encode_chat(request) for request in requests]
    replies = scope.generate(prompts, temperature=0.8, max_tokens=_SENTENCE_TOKENS, stop="sentence", seed=seed)
    return [text for reply in replies if (text := reply.text.strip().strip('"'))]


def _label(oracle: Oracle, pairs: Sequence[Pair], avoided: tuple[str, ...], rng: random.Random) -> list[list[Label]]:
    """For a few aspects of each sentence, the likely word that stands out most against the other sentences."""
    scope, aspects = oracle.base, wording()["written"]["aspects"]
    ends = [[at_the_end(scope.codec, text) for text in pair] for pair in pairs]
    vectors, chosen = TargetVectors(scope, oracle.layers), [rng.sample(list(aspects), _ASPECTS_A_PAIR) for _ in pairs]
    vectors.fill(chain.from_iterable(ends), progress=False)
    labels: list[list[Label]] = [[] for _ in pairs]
    for name in dict.fromkeys(chain.from_iterable(chosen)):
        rows = [(number, side) for number, names in enumerate(chosen) if name in names for side in (0, 1)]
        held = (vectors.of(ends[number][side], oracle.layers) for number, side in rows)
        queries = [Query(states, oracle.layers, aspects[name]["question"]) for states in held]
        prompts = [with_opening(scope.codec, p, aspects[name]["opening"]) for p in oracle.injection.prompts(queries)]
        log_probs = scope.logits(prompts, hooks=oracle.injection.hooks(queries))[:, 0].log_softmax(dim=-1)
        lift = log_probs - log_probs.mean(dim=0)
        for row, (number, side) in enumerate(rows):
            likely, margins = log_probs[row].topk(_LIKELIEST).indices, lift[row] - lift[row + 1 - 2 * side]
            best_first = likely[lift[row, likely].argsort(descending=True)].tolist()
            pieces = (scope.codec.decode_after(prompts[row], [t]) for t in best_first if margins[t] >= _MARGIN)
            words = [piece.strip() for piece in pieces if re.fullmatch(f" {_WORD}", piece)]
            labels[number] += [(name, word, side) for word in words if not word.casefold().startswith(avoided)][:1]
    return labels


def _about_pair(
    codec: Codec, pair: Pair, labels: Sequence[Label], drill: Drill, rng: random.Random
) -> Iterator[Question]:
    """As in classification, both sentences get the same questions, and each question is true of one of them."""
    aspects, varied = wording()["written"]["aspects"], wording()["varied"]
    asked = [(rng.choice(varied[aspects[name]["asks"]]).format(label=word), side) for name, word, side in labels]
    for number, (token, span) in enumerate(draw_places(drill, rng)):
        for side, text in enumerate(pair):
            target, bundle = as_user_turn(codec, text), (text_key(pair[0]), number)
            for place, (question, true_of) in enumerate(asked):
                at = positions_at(target, *(span if place % 3 == 2 else token))
                answer = answer_tokens(codec, YES_NO[true_of != side])
                yield Question("written label", target, at, question, answer, text_key(text), bundle)
            yield from _about_neighbours(codec, text, bundle, rng)


def _about_neighbours(codec: Codec, text: str, bundle: tuple[str, int], rng: random.Random) -> Iterator[Question]:
    target = as_user_turn(codec, text)
    end = len(target) - turn_ending_length(codec)
    first = end - len(codec.encode_literal(text))
    if end - first > 2 * _NEIGHBOURS:
        position, side = rng.randrange(first + _NEIGHBOURS, end - _NEIGHBOURS), rng.choice(["before", "after"])
        start = position + 1 - _NEIGHBOURS * (side == "before")
        said, question = target[start : start + _NEIGHBOURS], rng.choice(wording()["varied"][side])
        yield Question("written context", target, (position,), question, said, text_key(text), bundle)
