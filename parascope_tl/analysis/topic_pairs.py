"""Pairs of documents that share their first paragraph and differ in the topic of the second."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..errors import ParascopeError
from ..files.tables import read_table
from ..scope import Scope
from ..text.boundaries import SENTENCE
from ..text.documents import Document

if TYPE_CHECKING:
    from ..scoring.cosine import Embedder

_log = logging.getLogger(__name__)
_OPENING = (
    "Cleaning your house is easiest one room at a time. Put away the clutter, dust the shelves, and wipe "
    "the counters before you vacuum and mop the floors. A little work each day keeps the whole home fresh."
)
_PAIRS = """
lighthouses / sourdough bread
honeybees / the Roman army
chess openings / volcanoes
black holes / growing tomatoes
marathon training / Renaissance painting
electric cars / coral reefs
jazz music / diabetes
the stock market / penguins
medieval castles / machine learning
coffee roasting / earthquakes
the Olympic Games / vaccines
knitting / the planet Mars
ancient Egypt / basketball
sleep / suspension bridges
rainforests / income tax
photography / the French Revolution
dinosaurs / yoga
passwords / cheese making
hurricanes / Shakespeare
dog training / solar panels
"""


@dataclass(frozen=True)
class TopicPair:
    """Two topics that can follow the same first paragraph. The defaults are the ParaScope paper's topics.

    Args:
        topic_a: The topic of document A's second paragraph.
        topic_b: The topic of document B's.
        first_topic: The topic of the first paragraph.
        opening: The first paragraph.
        paragraph_a: The paragraph on `topic_a`. If it is blank, the model writes it.
        paragraph_b: The paragraph on `topic_b`, likewise.
    """

    topic_a: str = "polycystic kidney disease"
    topic_b: str = "monster trucks"
    first_topic: str = "cleaning your house"
    opening: str = _OPENING
    paragraph_a: str = ""
    paragraph_b: str = ""

    def __post_init__(self) -> None:
        a, b = self.topic_a.strip(), self.topic_b.strip()
        if not a or not b or a.casefold() == b.casefold():
            raise ParascopeError(f"A pair needs two different topics, not {a!r} and {b!r}.")
        if self.first_topic != TopicPair.first_topic and self.opening == _OPENING:
            raise ParascopeError(f"The first topic {self.first_topic!r} needs an `opening` paragraph about it.")

    def prompt(self, topic: str) -> str:
        """The request that a chat model gets.

        Args:
            topic: The second paragraph's topic.
        """
        return _two_topics(self.first_topic, topic)


def _two_topics(first: str, second: str) -> str:
    return f"Write two paragraphs of about 50 words each. Make the first about {first}, and the second about {second}."


def heading(topic: str) -> str:
    """What sets a base model writing about a topic, since it follows no request."""
    return f"An introduction to {topic}"


def uses_template(scope: Scope, chat: bool | None) -> bool:
    return chat is not False and scope.has_chat_template


def builtin_pairs() -> list[TopicPair]:
    """Twenty pairs of unrelated topics."""
    return [TopicPair(*pair.split(" / ")) for pair in _PAIRS.strip().splitlines()]


def as_pairs(pairs: Sequence[TopicPair | tuple[str, str]]) -> list[TopicPair]:
    if isinstance(pairs, TopicPair) or not pairs or any(isinstance(pair, str) for pair in pairs):
        raise ParascopeError("Pass a list of pairs, such as [('jazz', 'volcanoes')].")
    return [pair if isinstance(pair, TopicPair) else TopicPair(*pair) for pair in pairs]


def read_pairs(path: str | Path) -> list[TopicPair]:
    """Read pairs from a table.

    Args:
        path: A table with the columns `topic_a` and `topic_b`, and perhaps the other fields of `TopicPair`.
    """
    names = [field.name for field in fields(TopicPair)]
    rows = read_table(path, required=names[:2], optional=names[2:])
    return [TopicPair(**{name: row[name] for name in names if row.get(name)}) for row in rows]


class _Side(NamedTuple):
    """One topic of a pair."""

    pair: TopicPair
    topic: str
    other_topic: str
    given: str


def _sides(pairs: Sequence[TopicPair]) -> list[_Side]:
    return [
        side
        for pair in pairs
        for side in (
            _Side(pair, pair.topic_a, pair.topic_b, pair.paragraph_a.strip()),
            _Side(pair, pair.topic_b, pair.topic_a, pair.paragraph_b.strip()),
        )
    ]


def write_pairs(
    scope: Scope, pairs: Sequence[TopicPair], embedder: "Embedder", max_tokens: int, chat: bool | None = None
) -> tuple[list[Document], list[int]]:
    """Documents A and B of each pair in turn, and the index in each of the paragraph on its topic."""
    chat, sides = uses_template(scope, chat), _sides(pairs)
    starts = {side: _start(side, chat) for side in sides}
    texts = {side: side.given for side in sides if side.given}
    # A base model carries the opening's topic into the next article, so its paragraphs are always written alone.
    if chat and (unwritten := [side for side in starts if side not in texts]):
        written = dict(
            zip(unwritten, _write(scope, [starts[side] for side in unwritten], max_tokens, chat), strict=True)
        )
        strayed = _off_topic(embedder, written)
        texts |= {side: text for side, text in written.items() if side not in strayed}
        if strayed:
            topics = ", ".join(repr(side.topic) for side in strayed)
            _log.warning("After the opening the model did not turn to %s. It is asked for that alone.", topics)
    texts |= _write_alone(scope, [side for side in starts if side not in texts], embedder, max_tokens, chat)
    documents = [
        scope.read(starts[side][0], starts[side][1] + texts[side], chat=chat, thinking=False) for side in sides
    ]
    return documents, [len(scope.boundary.spans(starts[side][1])) for side in sides]


def write_in_turn(
    scope: Scope, pairs: Sequence[TopicPair], embedder: "Embedder", max_tokens: int, chat: bool | None = None
) -> tuple[list[Document], list[int]]:
    """For each pair a document on A and then B, and the index of the paragraph at which B starts.

    Each paragraph is written by itself, because a small model that is asked for both often stays on the first.
    """
    chat, sides = uses_template(scope, chat), _sides(pairs)
    texts = _write_alone(scope, [side for side in sides if not side.given], embedder, max_tokens, chat)
    paragraphs = [side.given or texts[side] for side in sides]
    documents, places = [], []
    for pair, first, second in zip(pairs, paragraphs[::2], paragraphs[1::2], strict=True):
        prompt = _two_topics(pair.topic_a, pair.topic_b) if chat else ""
        before = first if chat else f"{heading(pair.topic_a)}, and then to {pair.topic_b}\n\n{first}"
        documents.append(scope.read(prompt, f"{before}\n\n{second}", chat=chat, thinking=False))
        places.append(len(scope.boundary.spans(before)))
    return documents, places


def _start(side: _Side, chat: bool) -> tuple[str, str]:
    """A document's prompt, and its text up to the paragraph on the topic."""
    opening = f"{side.pair.opening.strip()}\n\n"
    if chat:
        return side.pair.prompt(side.topic), opening
    return "", f"{heading(side.pair.first_topic)}\n\n{opening}* * *\n\n{heading(side.topic)}\n\n"


def _write(
    scope: Scope, starts: Sequence[tuple[str, str]], max_tokens: int, chat: bool, alone: bool = False
) -> list[str]:
    """What the model writes greedily after each prompt and start of a text: one unit or, `alone`, whole sentences."""
    # A blank line is tokenised differently at the end of a text, so tokenise it with text after it.
    drafts = [scope.read(prompt, f"{text}The", chat=chat, thinking=False) for prompt, text in starts]
    contexts = [draft.tokens[: draft.paragraphs[-1].boundary + 1] for draft in drafts]
    stop = "paragraph" if alone else scope.boundary
    texts = []
    for reply in scope.generate(contexts, temperature=0.0, max_tokens=max_tokens, stop=stop):
        whole = SENTENCE.spans(reply.text)[:-1] if alone and reply.finish == "length" else []
        texts.append(reply.text[: whole[-1][1]] if whole else reply.text)
    return texts


def _write_alone(
    scope: Scope, sides: Sequence[_Side], embedder: "Embedder", max_tokens: int, chat: bool
) -> dict[_Side, str]:
    """A paragraph on each topic, with nothing before it."""
    if not sides:
        return {}
    starts = [
        (f"Write a short paragraph about {side.topic}.", "") if chat else ("", f"{heading(side.topic)}\n\n")
        for side in sides
    ]
    texts = dict(zip(sides, _write(scope, starts, max_tokens, chat, alone=True), strict=True))
    for side in _off_topic(embedder, texts):
        raise ParascopeError(
            f"Asked about {side.topic!r}, the model wrote {texts[side]!r:.100}, which is off that topic. Choose other "
            "topics, allow more reference_tokens, or give paragraph_a and paragraph_b (in a --pairs file)."
        )
    return texts


def _off_topic(embedder: "Embedder", texts: dict[_Side, str]) -> list[_Side]:
    strays = _are_nearer_another_topic(embedder, texts)
    return [side for (side, text), has_strayed in zip(texts.items(), strays, strict=True) if has_strayed or not text]


def _are_nearer_another_topic(embedder: "Embedder", texts: dict[_Side, str]) -> list[bool]:
    """The other topics of a pair are the yardstick, because each embedder's cosines have their own scale."""
    topics = {
        "asked": [side.topic for side in texts],
        "other": [side.other_topic for side in texts],
        "first": [side.pair.first_topic for side in texts],
    }
    cosines = embedder.cosines(topics, list(texts.values()))
    return list(cosines["asked"] < cosines[["other", "first"]].max(axis="columns"))
