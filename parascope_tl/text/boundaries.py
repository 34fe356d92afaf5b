"""Rules that cut text into the units that a decoder reads: paragraphs, sentences or a user's own."""

import re
from dataclasses import dataclass
from itertools import pairwise

from ..errors import ParascopeError

# The marks around a thinking model's reasoning: tags, Gemma's channel, and gpt-oss's channels with their headers.
_OPENS_REASONING = r"<think>|\[THINK\]|<\|channel>\w*|<\|channel\|>analysis(?:<\|message\|>)?"
_CLOSES_REASONING = r"</think>|\[/THINK\]|<channel\|>|<\|channel\|>[^<]*(?:<\|message\|>)?|<\|end\|>|<\|start\|>\w*"
_MARKER = re.compile(f"(?P<opens>{_OPENS_REASONING})|{_CLOSES_REASONING}")


def may_become_marker(text: str) -> bool:
    """Whether the text is the start of a marker that some tokenizers write in several tokens."""
    return any(marker.startswith(text) for marker in ("<think>", "</think>", "[THINK]", "[/THINK]"))


def ends_in_reasoning(text: str) -> bool:
    """Whether the last marker in the text opens a model's reasoning."""
    markers = list(_MARKER.finditer(text))
    return bool(markers and markers[-1]["opens"])


@dataclass(frozen=True)
class BoundaryRule:
    """Cuts a text into units, such as paragraphs. The markers around a model's reasoning always cut it too.

    Args:
        name: What a unit is called.
        separator: A regular expression. A unit ends where it starts to match, and the matched text belongs to no
            unit; use a lookahead or lookbehind to keep it.
    """

    name: str
    separator: str

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where each unit starts and ends, without the white space around it.

        Args:
            text: The text to cut.
        """
        units = [
            (offset + start, unit)
            for offset, section in _between(_MARKER, text)
            for start, unit in _between(self.separator, section)
        ]
        return [
            (start + len(unit) - len(unit.lstrip()), start + len(unit.rstrip()))
            for start, unit in units
            if unit.strip()
        ]

    def first_unit(self, text: str) -> str:
        """The first unit, or an empty text if there is none.

        Args:
            text: The text to cut.
        """
        return next((text[start:end] for start, end in self.spans(text)), "")

    def is_complete(self, text: str) -> bool:
        """Whether something ends the first unit.

        Args:
            text: The text so far.
        """
        spans = self.spans(text)
        return bool(spans) and any(cut.search(text, spans[0][1]) for cut in (re.compile(self.separator), _MARKER))


def _between(pattern: str | re.Pattern[str], text: str) -> list[tuple[int, str]]:
    """The stretches between the matches, each with its offset."""
    cuts = [(0, 0), *(match.span() for match in re.finditer(pattern, text)), (len(text), 0)]
    return [(start, text[start:end]) for (_, start), (end, _) in pairwise(cuts)]


PARAGRAPH = BoundaryRule("paragraph", r"\n[^\S\n]*\n")

_ABBREVIATIONS = [r"[A-Z]", "Mr", "Mrs", "Ms", "Dr", "Prof", "St", "vs", r"e\.g", r"i\.e"]
_NOT_AN_END = "".join(rf"(?<!\b{word}\.)" for word in _ABBREVIATIONS) + r"(?<!^\d\.)(?<!^\d\d\.)"
SENTENCE = BoundaryRule(
    "sentence", rf"(?m)(?:(?<=[.!?…])|(?<=[.!?…][\"'”’)\]])){_NOT_AN_END}\s|(?<=[。！？])(?![」』”。！？])|\n"
)

RULES = {rule.name: rule for rule in (PARAGRAPH, SENTENCE)}


def as_rule(rule: str | BoundaryRule) -> BoundaryRule:
    if isinstance(rule, BoundaryRule):
        return rule
    if rule not in RULES:
        raise ParascopeError(f"Unknown boundary rule {rule!r}. Use one of {list(RULES)} or a BoundaryRule.")
    return RULES[rule]
