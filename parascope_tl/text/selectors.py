"""Positions by meaning: a span of text, a turn, boundaries, and tokens that match a pattern."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..errors import ParascopeError
from .boundaries import BoundaryRule
from .documents import Document, Part


class Selector(ABC):
    """Names tokens of a document. `capture` gives a row for each, and an edit changes each."""

    @abstractmethod
    def find(self, document: Document) -> list[int]:
        """The positions, in order.

        Args:
            document: Where to look.
        """


class Trigger(Selector):
    """A selector that can also tell, while the model writes, whether the latest token is one of its own."""

    @abstractmethod
    def fires(self, reply: Sequence[str], rule: BoundaryRule) -> bool:
        """`reply` holds the texts of the latest tokens of the reply. At the prompt's last token it is empty."""


@dataclass(frozen=True)
class Span(Selector):
    """The tokens of a piece of text, in the prompt or the reply.

    Args:
        text: The text, exactly as it stands. A token that it only partly covers counts.
        occurrence: Which one is meant if it stands more than once: 0 is the first and -1 the last.
        last: Take only its last token.
    """

    text: str
    occurrence: int | None = None
    last: bool = False

    def find(self, document: Document) -> list[int]:
        """The span's positions.

        Args:
            document: Where to look.
        """
        whole, ends = "".join(document.pieces), [0, *accumulate(map(len, document.pieces))]
        starts = [match.start() for match in re.finditer(re.escape(self.text), whole)] if self.text else []
        if not starts:
            raise ParascopeError(f"{self.text!r:.60} is not in the text. Give it with the same case and spacing.")
        if not (len(starts) == 1 if self.occurrence is None else -len(starts) <= self.occurrence < len(starts)):
            raise ParascopeError(
                f"{self.text!r:.60} occurs {len(starts)} times. Lengthen it, or choose one with occurrence=0 to "
                f"{len(starts) - 1}."
            )
        start = starts[self.occurrence or 0]
        first = bisect_left(ends, ends[bisect_right(ends, start) - 1])
        positions = list(range(first, bisect_left(ends, start + len(self.text))))
        return positions[-1:] if self.last else positions


@dataclass(frozen=True)
class Turn(Selector):
    """The tokens of one message of a conversation, without the template's own.

    Args:
        role: "system", "user" or "assistant". By default any.
        index: Which of the messages with that role: 0 is the first and -1 the last.
        last: Take only its last token.
    """

    role: str | None = None
    index: int = -1
    last: bool = False

    def find(self, document: Document) -> list[int]:
        """The turn's positions.

        Args:
            document: Where to look.
        """
        turns = [turn for turn in document.turns if self.role in (None, turn.role) and turn.end > turn.start]
        if not -len(turns) <= self.index < len(turns):
            roles = ", ".join(turn.role for turn in document.turns if turn.end > turn.start)
            advice = f"Its turns are {roles}." if roles else "Pass a conversation, or a Document that is one."
            raise ParascopeError(f"The text has no {self.role or 'such'} turn with the index {self.index}. {advice}")
        positions = list(range(turns[self.index].start, turns[self.index].end))
        return positions[-1:] if self.last else positions


@dataclass(frozen=True)
class Boundaries(Trigger):
    """The last token before each paragraph of the reply. `at="boundaries"` is short for this.

    An edit cannot know what the model will write next, so it fires at each token after which a word would start a
    new paragraph: at the prompt's last token, and at every further blank line of several.

    Args:
        part: In `capture`, only those of the "reasoning" or of the "answer".
    """

    part: Part | None = None

    def find(self, document: Document) -> list[int]:
        """The boundaries' positions.

        Args:
            document: Where to look.
        """
        return [paragraph.boundary for paragraph in document.paragraphs if self.part in (None, paragraph.part)]

    def fires(self, reply: Sequence[str], rule: BoundaryRule) -> bool:
        if self.part:
            raise ParascopeError("An edit cannot tell the parts of a reply apart. Use Boundaries() with no `part`.")
        text = "".join(reply)
        return rule.spans(text + " X")[-1][0] == len(text) + 1


@dataclass(frozen=True)
class Matching(Trigger):
    """The tokens of the reply whose text matches a pattern. An edit fires at each one as the model writes it.

    Args:
        pattern: A regular expression, which is looked for in each token's text.
    """

    pattern: str

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ParascopeError(f"{self.pattern!r} is not a regular expression ({error}). Use re.escape.") from None

    def find(self, document: Document) -> list[int]:
        """The matching tokens' positions.

        Args:
            document: Where to look.
        """
        reply = range(document.prompt_length, len(document.tokens))
        return [position for position in reply if re.search(self.pattern, document.pieces[position])]

    def fires(self, reply: Sequence[str], rule: BoundaryRule) -> bool:
        return bool(reply) and re.search(self.pattern, reply[-1]) is not None
