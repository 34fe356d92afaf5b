"""`parascope-tl explore`."""

from dataclasses import dataclass
from typing import ClassVar

import tyro

from .. import defaults
from ..errors import ParascopeError, require_positive
from ._base import Conversing, Experiment, Results


@dataclass(frozen=True, kw_only=True)
class Explore(Experiment, Conversing):
    """Let a model write, read every token, and save a page on which to click them."""

    prompt: tyro.conf.Positional[str]
    """What the model is asked."""
    questions: tuple[str, ...] = ()
    """Questions to answer for every token. Candidates go after a bar: "What is it about? | tides, jazz"."""
    document_tokens: int = 128
    """The longest document."""
    max_tokens: int = 24
    """The longest decoding or free answer."""
    temperature: float = 0.3
    """The temperature at which the document is written. Decodings are greedy."""
    embedder: tyro.conf.Suppress[str] = ""

    name = "explore"
    section = "First steps"
    quick_defaults: ClassVar = {"model": defaults.SMALL_MODEL, "document_tokens": 48, "max_tokens": 12}

    def check(self) -> None:
        super().check()
        require_positive(document_tokens=self.document_tokens)
        for question, candidates in self._candidates().items():
            if not question or len(candidates) == 1:
                raise ParascopeError(
                    'Write each of --questions as "What is it about?" or, with two or more candidates, as '
                    '"What is it about? | tides, jazz".'
                )

    def run(self) -> Results:
        from ..analysis.explorer import explore
        from ..viz.report import Report

        scope = self.load_scope(self.model)
        explorer = explore(
            scope,
            self.as_conversation(self.prompt),
            questions=self._candidates(),
            decoding={"max_tokens": self.max_tokens},
            chat=None if self.chat else False,
            thinking=self.thinking or None,
            max_tokens=self.document_tokens,
            temperature=self.temperature,
            seed=self.seed,
        )
        report = Report("What each token holds")
        report.view(explorer.view())
        readings = explorer.table()
        return Results(report, readings, readings, scope)

    def _candidates(self) -> dict[str, list[str]]:
        parts = (entry.rsplit("|", 1) for entry in self.questions)
        return {
            question.strip(): list(dict.fromkeys(filter(None, map(str.strip, "".join(listed).split(",")))))
            for question, *listed in parts
        }
