"""Rules that cut text into the units that a decoder reads: paragraphs, sentences or a user's own."""

import re
from dataclasses import dataclass
from itertools import pairwise

from ..errors import ParascopeError


@dataclass(frozen=True)
class BoundaryRule:
    """A unit ends where the regular expression `separator` starts to match.

    The matched text belongs to no unit; use a lookahead or lookbehind to keep it.
    """

    name: str
    separator: str

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where each unit starts and ends, without the white space around it."""
        cuts = [(0, 0), *(match.span() for match in re.finditer(self.separator, text)), (len(text), 0)]
        units = [(start, text[start:end]) for (_, start), (end, _) in pairwise(cuts)]
        return [
            (start + len(unit) - len(unit.lstrip()), start + len(unit.rstrip()))
            for start, unit in units
            if unit.strip()
        ]

    def first_unit(self, text: str) -> str:
        return next((text[start:end] for start, end in self.spans(text)), "")

    def is_complete(self, text: str) -> bool:
        """Whether a separator follows the first unit."""
        spans = self.spans(text)
        return bool(spans) and re.compile(self.separator).search(text, spans[0][1]) is not None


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
