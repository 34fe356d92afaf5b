"""`parascope-tl oracle ask`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import tyro

from .. import defaults
from ..errors import ParascopeError, require_positive
from ._base import print_table
from .oracle_train import OracleModel

if TYPE_CHECKING:
    from ..oracle.asking import Oracle


@dataclass(frozen=True, kw_only=True)
class UsingOracle(OracleModel):
    oracle: tyro.conf.Positional[str] = ""
    """A trained oracle: a folder or a Hugging Face name. Without one, the model is its own oracle, untrained."""
    model: str = ""
    """The base model. By default the one that the oracle names, or else SmolLM2-1.7B-Instruct."""
    target: str | None = None
    """A fine-tune of the base model to read instead."""
    layers: tuple[int, ...] | None = None
    """The layer indices to read. By default those that the oracle records, or all if it is untrained."""
    base_name: str | None = None
    """The hub name of --model, if that is a folder with another name."""

    def load_oracle(self) -> Oracle:
        """The oracle that is named, or else the untrained one."""
        from ..oracle.asking import Oracle, base_model_of

        scope = self.load_scope(self.model or (base_model_of(self.oracle) if self.oracle else defaults.MODEL))
        target = self.load_scope(self.target) if self.target else None
        if not self.oracle:
            return Oracle.untrained(scope, layers=self.layers, target=target)
        return Oracle.load(scope, self.oracle, layers=self.layers, target=target, base_name=self.base_name)


@dataclass(frozen=True, kw_only=True)
class OracleAsk(UsingOracle):
    """Ask about a text's activations. It needs no training."""

    text: tuple[str, ...]
    """What the target reads. Give several to ask about each."""
    question: tuple[str, ...]
    """One or more."""
    last: int = 1
    """How many of a text's last tokens the oracle gets."""
    chat: bool = True
    """Read each text as a user's turn, if the model has a chat template."""
    candidates: tuple[str, ...] = ()
    """Give the probability of each of these answers, such as happy angry, and write none. It is the most reliable."""
    samples: int = 1
    """Above 1, take the questions as paraphrases, and give the commonest answer with its agreement."""
    max_tokens: int = 32
    """The longest answer."""

    name = "oracle ask"
    section = "Oracles"

    def check(self) -> None:
        super().check()
        require_positive(last=self.last, samples=self.samples, max_tokens=self.max_tokens)
        if not self.text or not self.question or not all(map(str.strip, self.text + self.question)):
            raise ParascopeError("Give at least one --text and one --question that are not blank.")

    def run(self) -> None:
        import pandas as pd

        from ..oracle.questions import as_user_turn, turn_ending_length

        oracle = self.load_oracle()
        codec = oracle.target.codec
        inputs = [as_user_turn(codec, text) if self.chat else codec.encode(text) for text in self.text]
        end = -turn_ending_length(codec) if self.chat else 0
        acts = oracle.target.capture(inputs, oracle.sites, at=list(range(end - self.last, end)))
        writing: dict[str, Any] = {"max_tokens": self.max_tokens, "seed": self.seed}
        if self.candidates:
            table = oracle.probabilities(acts, self.question, self.candidates).reset_index(allow_duplicates=True)
        elif self.samples > 1:
            table = oracle.confidence(acts, self.question, self.samples, **writing).reset_index()
        else:
            table = oracle.ask_all(acts, self.question, **writing).drop(columns="sample")
        texts = pd.Series([self.text[row] for row in table.iloc[:, 0]], name="text").str[:40]
        print_table(pd.concat([texts, table.iloc[:, 1:]], axis="columns"))
