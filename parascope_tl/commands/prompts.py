"""`parascope-tl prompts`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from .. import defaults
from ..errors import ParascopeError, require_positive
from ._base import Chatting, Seeded, cache_beside

if TYPE_CHECKING:
    from ..text.codec import Prompt

_DOCUMENTS = 2400
_CHUNK = 1024


@dataclass(frozen=True, kw_only=True)
class PromptSettings(Chatting, Seeded):
    documents: int | None = None
    """How many prompts or texts to take. By default all of a file, and otherwise 2,400."""
    prompts: Path | None = None
    """Your prompts: a table with a `prompt` or `messages` column, or one a line. By default the built-in ones."""
    writer: str | None = None
    """A chat model that writes a prompt for each passage."""
    passages: Path | None = None
    """The writer's passages: a table with a `text` column."""
    dataset: str = defaults.PASSAGES
    """The hub dataset that the writer streams when no passages are given."""

    def write_prompts(self, path: Path) -> None:
        """Save the prompts as JSON Lines."""
        from ..files.atomic import save_table

        prompts = self.make_prompts(cache_beside(path))
        save_table(path, ({"prompt" if isinstance(prompt, str) else "messages": prompt} for prompt in prompts))

    def check(self) -> None:
        super().check()
        require_positive(documents=self.documents)
        if not self.writer and (self.passages or self.dataset != PromptSettings.dataset):
            raise ParascopeError("Passages need a chat model to turn them into prompts. Name one with --writer.")
        if self.writer and self.prompts:
            raise ParascopeError("--prompts and --writer both give the prompts. Drop one of them.")

    def make_prompts(self, cache: Path) -> Iterator[Prompt]:
        """The prompts of --prompts, of --writer, whose replies are kept in `cache`, or else the built-in ones."""
        from ..data.prompts import read_prompts

        if self.prompts:
            return islice(read_prompts(self.prompts), self.documents)
        if self.writer:
            return self._written_prompts(self.writer, cache)
        return self.builtin_prompts()

    def builtin_prompts(self, chat: bool = True) -> Iterator[str]:
        """Requests for a chat model, or else titles for a base model to write under."""
        from ..data.writing_prompts import builtin_prompts

        return builtin_prompts(self.documents or _DOCUMENTS, self.seed, chat=chat)

    def _written_prompts(self, writer: str, cache: Path) -> Iterator[str]:
        from ..data.prompts import prompts_from_passages, read_texts, stream_passages

        if self.passages:
            passages = islice((text for _, text in read_texts(self.passages)), self.documents)
        else:
            passages = islice(stream_passages(self.dataset), self.documents or _DOCUMENTS)
        chat, asked, written = self.load_chat(writer, cache), 0, 0
        while chunk := list(islice(passages, _CHUNK)):
            prompts = [prompt for prompt in prompts_from_passages(chat, chunk) if prompt]
            asked, written = asked + len(chunk), written + len(prompts)
            yield from prompts
        if not written:
            raise ParascopeError(
                f"{writer} gave no prompt for any of {asked} passages. Check it, or use a larger model."
            )
        print(f"{writer} wrote {written} prompts, and failed on {asked - written} passages.")


@dataclass(frozen=True, kw_only=True)
class Prompts(PromptSettings):
    """Make writing prompts."""

    out: Path
    """The JSON Lines file to write."""

    name = "prompts"

    def run(self) -> None:
        self.write_prompts(self.out)
        print(f"Prompts: {self.out}")
