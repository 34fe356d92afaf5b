"""`parascope-tl oracle ask`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import tyro

from .. import defaults
from ..errors import ParascopeError, require_positive
from ._base import Conversing, print_table
from .oracle_train import OracleModel

if TYPE_CHECKING:
    import pandas as pd

    from ..hooks.activations import Activations
    from ..hooks.positions import At
    from ..oracle.asking import Oracle
    from ..scope import Scope
    from ..text.codec import Prompt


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
class OracleAsk(UsingOracle, Conversing):
    """Ask about a text's activations. It needs no training."""

    text: tuple[str, ...] = ()
    """What the target reads. Give several to ask about each."""
    conversation: Path | None = None
    """A file with one conversation or several, in place of --text."""
    question: tuple[str, ...]
    """One or more."""
    at: str | None = None
    """The tokens that the oracle gets: all, boundaries, a position, or a slice such as 3:8 or --at=-5:."""
    span: str | None = None
    """Or the tokens of this piece of the text."""
    turn: str | None = None
    """Or those of a message with this role: system, user or assistant."""
    occurrence: int | None = None
    """Which one --span or --turn means: 0 is the first and -1 the last. A turn is by default the last."""
    last: int | None = None
    """Only the last so many of those tokens. If none are named, the oracle gets the text's last, by default one."""
    each: bool = False
    """Ask about each token by itself, and not about all together."""
    difference: bool = False
    """Read the activations of --target minus those of the base model."""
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
        if (
            not (self.text or self.conversation)
            or not self.question
            or not all(map(str.strip, self.text + self.question))
        ):
            raise ParascopeError("Give at least one --text and one --question that are not blank.")
        if self.conversation and self.text:
            raise ParascopeError("--text and --conversation both say what is read. Drop one of them.")
        if (self.conversation or self.turn) and not self.chat:
            raise ParascopeError("--conversation and --turn need the chat template. Drop --no-chat.")
        if sum(flag is not None for flag in (self.at, self.span, self.turn)) > 1:
            raise ParascopeError("--at, --span and --turn each name the tokens. Give only one.")
        if self.at is not None and not re.fullmatch(r"all|boundaries|-?\d{1,9}|(-?\d{1,9})?:(-?\d{1,9})?", self.at):
            raise ParascopeError(
                f"--at must be all, boundaries, a position or a slice such as 3:8, not {self.at!r:.60}."
            )
        if self.occurrence is not None and not (self.span or self.turn):
            raise ParascopeError("--occurrence chooses among spans or turns. Give --span or --turn.")
        if self.difference and not self.target:
            raise ParascopeError("--difference compares a fine-tune with the base model. Name it with --target.")

    def run(self) -> None:
        import pandas as pd

        from ..data.prompts import read_conversations
        from ..text.codec import as_messages

        given = read_conversations(self.conversation) if self.conversation else self.text
        prompts = list(map(self.as_conversation, given))
        oracle = self.load_oracle()
        tokens, positions = self._find_tokens(oracle.target, prompts)
        acts = self._capture(oracle, tokens, positions)
        rows = acts.by_input() if not self.each else [acts[row] for row in range(len(acts))]
        pieces, labels = list(map(oracle.target.codec.pieces, tokens)), []
        for row in (part.rows[0] for part in rows):
            label = {"text": as_messages(given[row.document])[-1]["content"][:40]}
            label |= {"position": str(row.position)} if self.each else {}
            labels.append(label | {"tokens": "".join(pieces[row.document][place] for place in row.positions)[-40:]})
        table = self._answers(oracle, rows)
        print_table(pd.concat([pd.DataFrame([labels[row] for row in table.iloc[:, 0]]), table.iloc[:, 1:]], axis=1))

    def _find_tokens(self, target: Scope, prompts: Sequence[Prompt]) -> tuple[list[list[int]], list[list[int]]]:
        """Each input's ids, and the positions that the options name."""
        from ..oracle.questions import as_user_turn, turn_ending_length
        from ..text.codec import as_messages
        from ..text.selectors import Turn

        reader, codec, at = copy(target), target.codec, self._named_positions()
        reader.thinking = self.thinking
        inputs: list[Any]
        if self.conversation or self.system or self.prefill or self.thinking or self.turn:
            inputs, default = list(map(as_messages, prompts)), cast("At", Turn())
        elif at == "boundaries":  # only a reply has them
            inputs = [reader.read("", text, chat=False) for text in self.text]
        else:
            inputs = [as_user_turn(codec, text) if self.chat else codec.encode(text) for text in self.text]
            default = slice(None, -turn_ending_length(codec) * self.chat or None)
        found = reader.capture(inputs, [], at=default if at is None else at)
        named = {part.rows[0].document: list(part.rows[0].positions) for part in found.by_input()}
        if missing := [number for number in range(len(inputs)) if number not in named]:
            raise ParascopeError(f"--at {self.at} names no token of input {missing[0]}. Check the positions.")
        count = self.last or int(at is None)
        return reader.to_tokens(inputs), [positions[-count:] for positions in named.values()]

    def _named_positions(self) -> At | None:
        from ..text.selectors import Span, Turn

        if self.span is not None:
            return Span(self.span, self.occurrence)
        if self.turn is not None:
            return Turn(self.turn, -1 if self.occurrence is None else self.occurrence)
        if self.at is None or self.at in ("all", "boundaries"):
            return cast("At | None", self.at)
        return slice(*(int(end) if end else None for end in self.at.split(":"))) if ":" in self.at else int(self.at)

    def _capture(self, oracle: Oracle, tokens: list[list[int]], positions: list[list[int]]) -> Activations:
        from ..hooks.positions import EachToken

        acts = oracle.target.capture(tokens, oracle.sites, at=EachToken(positions))
        return acts - oracle.base.capture(tokens, oracle.sites, at=EachToken(positions)) if self.difference else acts

    def _answers(self, oracle: Oracle, rows: list[Activations]) -> pd.DataFrame:
        """The first column holds the row that each answer is about."""
        writing: dict[str, Any] = {"max_tokens": self.max_tokens, "seed": self.seed}
        if self.candidates:
            return oracle.probabilities(rows, self.question, self.candidates).reset_index(allow_duplicates=True)
        if self.samples > 1:
            return oracle.confidence(rows, self.question, self.samples, **writing).reset_index()
        return oracle.ask_all(rows, self.question, **writing).drop(columns="sample")
