"""`parascope-tl corpus`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .. import processes
from ..data.corpus import Corpus
from ..data.corpus_writer import Source, write_corpus
from ..data.prompts import read_prompts, read_texts, set_apart
from ..errors import ParascopeError
from ..files.cache import digest
from ..hooks.hook_points import probe_sites
from ..scope import Scope
from .common import load_scope
from .options import CorpusSettings, MakeCorpus
from .prompts import check_prompt_settings, make_prompts, write_prompts


@dataclass(frozen=True)
class _Rereadable:
    """Reads its source anew on each pass, so that the prompts need not fit in memory."""

    read: Callable[[], Iterator[Source]]

    def __iter__(self) -> Iterator[Source]:
        return self.read()


def run(options: MakeCorpus) -> None:
    sources = corpus_sources(options, options.out)
    print(make_corpus(options, load_scope(options, options.model, options.boundary), sources, options.out))


def corpus_sources(options: CorpusSettings, folder: Path) -> Iterable[Source]:
    """The prompts or texts, checked to the last row before any model is loaded."""
    check_prompt_settings(options)
    if texts := options.texts:
        if options.prompts or options.writer:
            raise ParascopeError("--texts already has its prompts, so drop --prompts and --writer.")
        if texts.suffix.lower() in (".txt", ""):
            raise ParascopeError(f"The lines of {texts} cannot hold paragraphs. Use a table with a `text` column.")
        sources = _Rereadable(
            lambda: ((set_apart(own, options.chat), text) for own, text in islice(read_texts(texts), options.documents))
        )
    elif options.writer:
        # Written once: a request that fails now and works on a restart must not change the corpus.
        passages = list(islice(read_texts(options.passages), options.documents)) if options.passages else None
        origin = [options.writer, passages, options.dataset, options.documents]
        written = folder / f"prompts-{digest(origin)[:8]}.jsonl"
        is_written = written.exists()
        processes.wait()
        if not is_written:
            write_prompts(options, written)
        sources = _Rereadable(lambda: read_prompts(written))
    else:
        sources = _Rereadable(lambda: make_prompts(options, folder))
    print(f"{sum(1 for _ in sources)} documents")
    return sources


def make_corpus(
    options: CorpusSettings, scope: Scope, sources: Iterable[Source], folder: Path, also: Sequence[str] = ()
) -> Corpus:
    sites = scope.sites(options.sites) if options.sites else probe_sites(scope.hook_points)
    return write_corpus(
        scope,
        sources,
        folder,
        sites=sites + (scope.sites() if options.keep_stream else []) + list(also),
        chat=options.chat,
        max_tokens=options.document_tokens,
        temperature=options.temperature,
        seed=options.seed,
        test=options.test,
        validation=options.validation,
        shard_size=options.shard_size,
    )
