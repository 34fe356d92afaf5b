"""Guesses that read no activations."""

from typing import Any

from ..lens.activations import Activations
from ..lens.scope import Scope
from .base import BLANK, Decoder, blank_prompt, write_paragraphs


class Blind(Decoder):
    """The floor: what the model writes after the blank prompt alone."""

    name = "blind"

    def __init__(self, scope: Scope, *, blank: str = BLANK) -> None:
        self.scope, self.prompt = scope, blank_prompt(scope, blank)

    def guess(self, acts: Activations, **settings: Any) -> list[list[str]]:
        return write_paragraphs(self.scope, [self.prompt] * len(acts), **settings)
