"""Pairs of documents that share their first paragraph and differ in the topic of the second."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from ..errors import ParascopeError
from ..files.tables import read_table
from ..lens.documents import Document
from ..lens.scope import Scope

_OPENING = (
    "Cleaning your house is easiest one room at a time. Put away the clutter, dust the shelves, and wipe "
    "the counters before you vacuum and mop the floors. A little work each day keeps the whole home fresh."
)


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
        return (
            f"Write two paragraphs of about 50 words each. Make the first about {self.first_topic}, "
            f"and the second about {topic}."
        )


def read_pairs(path: str | Path) -> list[TopicPair]:
    names = [field.name for field in fields(TopicPair)]
    rows = read_table(path, required=names[:2], optional=names[2:])
    return [TopicPair(**{name: row[name] for name in names if row.get(name)}) for row in rows]


def write_pairs(
    scope: Scope, pairs: Sequence[TopicPair], max_tokens: int, chat: bool = True
) -> tuple[list[Document], list[int]]:
    """Documents A and B of each pair in turn, and the index in each of the paragraph after the opening."""
    sides = [
        (pair.prompt(topic), f"{pair.opening.strip()}\n\n", topic, given)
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
