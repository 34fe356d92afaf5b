"""Pairs of documents that share their first paragraph and differ in the topic of the second."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from ..data.prompts import set_apart
from ..errors import ParascopeError
from ..files.tables import read_table
from ..scope import Scope
from ..text.boundaries import SENTENCE
from ..text.documents import Document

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
    topic_a: str = "polycystic kidney disease"
    topic_b: str = "monster trucks"
    first_topic: str = "cleaning your house"
    opening: str = _OPENING
    """The first paragraph, which is about `first_topic`."""
    paragraph_a: str = ""
    """The second paragraph on each topic. If blank, the model writes it."""
    paragraph_b: str = ""

    def __post_init__(self) -> None:
        a, b = self.topic_a.strip(), self.topic_b.strip()
        if not a or not b or a.casefold() == b.casefold():
            raise ParascopeError(f"A pair needs two different topics, not {a!r} and {b!r}.")
        if self.first_topic != TopicPair.first_topic and self.opening == _OPENING:
            raise ParascopeError(f"The first topic {self.first_topic!r} needs an `opening` paragraph about it.")

    def prompt(self, topic: str) -> str:
        return _two_topics(self.first_topic, topic)


def _two_topics(first: str, second: str) -> str:
    return f"Write two paragraphs of about 50 words each. Make the first about {first}, and the second about {second}."


def builtin_pairs() -> list[TopicPair]:
    return [TopicPair(*pair.split(" / ")) for pair in _PAIRS.strip().splitlines()]


def as_pairs(pairs: Sequence[TopicPair | tuple[str, str]]) -> list[TopicPair]:
    if isinstance(pairs, TopicPair) or not pairs or any(isinstance(pair, str) for pair in pairs):
        raise ParascopeError("Pass a list of pairs, such as [('jazz', 'volcanoes')].")
    return [pair if isinstance(pair, TopicPair) else TopicPair(*pair) for pair in pairs]


def read_pairs(path: str | Path) -> list[TopicPair]:
    names = [field.name for field in fields(TopicPair)]
    rows = read_table(path, required=names[:2], optional=names[2:])
    return [TopicPair(**{name: row[name] for name in names if row.get(name)}) for row in rows]


def write_pairs(
    scope: Scope, pairs: Sequence[TopicPair], max_tokens: int, chat: bool = True
) -> tuple[list[Document], list[int]]:
    """Documents A and B of each pair in turn, and the index in each of the paragraph after the opening."""
    sides = [
        (set_apart(pair.prompt(topic), chat), f"{pair.opening.strip()}\n\n", topic, given)
        for pair in pairs
        for topic, given in ((pair.topic_a, pair.paragraph_a), (pair.topic_b, pair.paragraph_b))
    ]
    places = [len(scope.boundary.spans(opening)) for _, opening, _, _ in sides]
    contexts = {}
    for index, (prompt, opening, _, given) in enumerate(sides):
        if not given:
            # A blank line is tokenised differently at the end of a text, so tokenise it with text after it.
            draft = scope.read(prompt, opening + "The", chat=chat)
            contexts[index] = draft.tokens[: draft.paragraphs[places[index]].boundary + 1]
    written = {}
    if contexts:
        greedy = scope.generate(list(contexts.values()), temperature=0.0, max_tokens=max_tokens, stop=scope.boundary)
        written = dict(zip(contexts, greedy, strict=True))
    documents = []
    for index, (prompt, opening, topic, given) in enumerate(sides):
        if not (text := given or written[index].text):
            raise ParascopeError(f"The model wrote nothing about {topic!r}. Give paragraph_a and paragraph_b.")
        documents.append(scope.read(prompt, opening + text, chat=chat))
    return documents, places


def write_in_turn(
    scope: Scope, pairs: Sequence[TopicPair], max_tokens: int, chat: bool = True
) -> tuple[list[Document], list[int]]:
    """For each pair a document on A and then B, and the index of the paragraph at which B starts.

    Each paragraph is written by itself, because a small model that is asked for both often stays on the first.
    """
    sides = [side for pair in pairs for side in ((pair.topic_a, pair.paragraph_a), (pair.topic_b, pair.paragraph_b))]
    texts = {topic: "" for topic, given in sides if not given}
    if texts:
        prompts = [
            scope.prompt_tokens(set_apart(f"Write a short paragraph about {topic}.", chat), chat) for topic in texts
        ]
        written = scope.generate(prompts, temperature=0.0, max_tokens=max_tokens, stop="paragraph")
        for topic, own in zip(list(texts), written, strict=True):
            if not own.text:
                raise ParascopeError(f"The model wrote nothing about {topic!r}. Give paragraph_a and paragraph_b.")
            whole = SENTENCE.spans(own.text)[:-1] if own.finish == "length" else []
            texts[topic] = own.text[: whole[-1][1]] if whole else own.text
    paragraphs = [given.strip() or texts[topic] for topic, given in sides]
    documents = [
        scope.read(set_apart(_two_topics(pair.topic_a, pair.topic_b), chat), f"{first}\n\n{second}", chat=chat)
        for pair, first, second in zip(pairs, paragraphs[::2], paragraphs[1::2], strict=True)
    ]
    return documents, [len(scope.boundary.spans(first)) for first in paragraphs[::2]]
