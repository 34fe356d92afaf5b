"""`parascope-tl corpus`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .. import defaults
from ..errors import ParascopeError
from ._base import Conversing, OnPart, Studying
from .prompts import PromptSettings

if TYPE_CHECKING:
    from ..data.corpus import Corpus
    from ..data.corpus_writer import Source
    from ..scope import Scope
    from ._output import Outputs


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(PromptSettings, Studying, Conversing, OnPart):
    texts: Path | None = None
    """Capture from texts that you have: a table with `text` and perhaps `prompt`, or `messages` with the reply last."""
    document_tokens: int = defaults.DOCUMENT_TOKENS
    """The longest document that the model writes, in tokens."""
    boundary: Literal["paragraph", "sentence"] = "paragraph"
    """The unit to decode."""
    sites: tuple[str, ...] = ()
    """Hook points or patterns to store. By default attention and MLP outputs of the last 3/7 of the layers."""
    keep_stream: bool = False
    """Also store the whole residual stream."""
    test: float = defaults.TEST_SHARE
    """The share of documents held out for the results."""
    validation: float = defaults.VALIDATION_SHARE
    """The share of documents on which the ridge penalty is chosen."""
    shard_size: int = 256
    """Documents in a shard, which is the most that a stopped run loses."""

    def check(self) -> None:
        super().check()
        if self.texts and (self.prompts or self.writer):
            raise ParascopeError("--texts already has its prompts, so drop --prompts and --writer.")
        if self.texts and self.texts.suffix.lower() in (".txt", ""):
            raise ParascopeError(f"The lines of {self.texts} cannot hold paragraphs. Use a table with a `text` column.")

    def corpus_sources(self, folder: Path) -> Iterable[Source]:
        """The prompts or texts, checked to the last row before any model is loaded."""
        from ..data.prompts import read_prompts, read_texts

        if texts := self.texts:
            sources = _Rereadable(lambda: islice(read_texts(texts), self.documents))
        elif self.writer:
            written = self._prompts_written_once(folder)
            sources = _Rereadable(lambda: read_prompts(written))
        else:
            sources = _Rereadable(lambda: self.make_prompts(folder))
        print(f"{sum(1 for _ in sources)} documents")
        return sources

    def _prompts_written_once(self, folder: Path) -> Path:
        """A request that fails now and works on a restart must not change the corpus, so the prompts are kept."""
        from .. import processes
        from ..data.prompts import read_texts
        from ..files.hashing import digest

        passages = list(islice(read_texts(self.passages), self.documents)) if self.passages else None
        path = folder / f"prompts-{digest([self.writer, passages, self.dataset, self.documents])[:8]}.jsonl"
        is_written = path.exists()
        processes.wait()
        if is_written:
            print(f"Resuming with the prompts that {self.writer} wrote earlier, in {path}")
        else:
            self.write_prompts(path)
        return path

    def make_corpus(self, scope: Scope, sources: Iterable[Source], folder: Path, also: Sequence[str] = ()) -> Corpus:
        """Write or resume the corpus in `folder`. It stores the sites in `also` beside those that the options name."""
        from ..data.corpus_writer import write_corpus
        from ..data.prompts import set_apart
        from ..hooks.hook_points import probe_sites

        def prepared(source: Any) -> Source:
            if isinstance(source, tuple):
                return set_apart(self.as_conversation(source[0]), chat), source[1]
            return self.as_conversation(source)

        chat = self.uses_template(scope)
        if not (chat or self.texts or self.prompts or self.writer):
            sources = _Rereadable(lambda: self.builtin_prompts(chat=False))
        sites = scope.sites(self.sites) if self.sites else probe_sites(scope.hook_points)
        return write_corpus(
            scope,
            _Rereadable(lambda: map(prepared, sources)),
            folder,
            sites=sites + (scope.sites() if self.keep_stream else []) + list(also),
            chat=chat,
            thinking=self.thinking,
            part=self.part,
            max_tokens=self.document_tokens,
            temperature=self.temperature,
            seed=self.seed,
            test=self.test,
            validation=self.validation,
            shard_size=self.shard_size,
        )


@dataclass(frozen=True, kw_only=True)
class MakeCorpus(CorpusSettings):
    """Write documents and store the activations at their boundaries. Run it again to resume."""

    out: Path
    """The corpus folder."""

    name = "corpus"

    def outputs(self) -> Outputs:
        from ..data.corpus import LAYOUT

        return {self.out: LAYOUT, self.out / ".cache": "folder"}

    def run(self) -> None:
        sources = self.corpus_sources(self.out)
        print(self.make_corpus(self.load_scope(self.model, self.boundary), sources, self.out))


@dataclass(frozen=True)
class _Rereadable:
    """Reads its source anew on each pass, so that the prompts need not fit in memory."""

    read: Callable[[], Iterator[Source]]

    def __iter__(self) -> Iterator[Source]:
        return self.read()
