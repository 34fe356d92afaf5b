"""Making a corpus, shard by shard, so that a stopped run resumes and memory stays flat."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from .. import processes
from ..defaults import DOCUMENT_TOKENS, TEST_SHARE, VALIDATION_SHARE
from ..errors import ParascopeError, require_positive
from ..files.atomic import write_json_lines
from ..files.outputs import Manifest, output_folder, require_same_settings
from ..hooks.activations import Activations
from ..hooks.hook_points import Layers, Sites, probe_sites
from ..hooks.identity import ModelIdentity
from ..scope import Scope
from ..text.documents import Document
from .corpus import FORMAT, LAYOUT, Corpus, shard_path

Source = str | tuple[str, str]
"""A prompt for the model to answer, or a prompt and the text that answers it."""


def write_corpus(
    scope: Scope,
    sources: Iterable[Source],
    folder: str | Path,
    *,
    sites: Sites = None,
    layers: Layers = None,
    chat: bool = True,
    max_tokens: int = DOCUMENT_TOKENS,
    temperature: float = 0.3,
    seed: int = 0,
    test: float = TEST_SHARE,
    validation: float = VALIDATION_SHARE,
    shard_size: int = 256,
) -> Corpus:
    """Write or read each document, and store its boundaries' activations; by default the probe's input.

    `sources` is passed over twice, so a one-off iterator is first read into memory.
    """
    require_positive(shard_size=shard_size, max_tokens=max_tokens)
    if min(test, validation) < 0 or test + validation >= 1:
        raise ParascopeError(f"The shares test={test} and validation={validation} must leave some for training.")
    if isinstance(sources, str | Path):
        raise ParascopeError("Pass a list of prompts, not one text or a path. read_prompts(path) reads a file.")
    folder = Path(folder)
    sources = list(sources) if isinstance(sources, Iterator) else sources
    names = probe_sites(scope.hook_points, layers) if sites is None else scope.sites(sites, layers)
    sampling: dict[str, Any] = {"chat": chat, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    settings = {
        "sites": names,
        "boundary": asdict(scope.boundary),
        "sampling": sampling,
        "dtype": str(scope.dtype),
        "test": test,
        "validation": validation,
        "shard_size": shard_size,
    }

    def read(prompt: str, text: str) -> Document:
        return scope.read(prompt, text, chat=chat and bool(prompt))

    def check(source: Source) -> None:
        if isinstance(source, str):
            scope.to_tokens([scope.prompt_tokens(source, chat)], max_tokens)
        else:
            read(*source)

    def make(batch: list[Any], first: int) -> tuple[list[Document], Activations]:
        if isinstance(batch[0], str):
            return scope.write_and_capture(batch, names, first_row=first, **sampling)
        documents = [read(*source) for source in batch]
        acts = scope.capture(documents, names)
        # With no prompt, a first paragraph follows the start token alone, which is the same in every document.
        return documents, acts[
            [place for place, row in enumerate(acts.rows) if documents[row.document].prompt or row.paragraph]
        ]

    def require_same(stored: Manifest) -> None:
        ModelIdentity(**stored["model"]).require_same_edits(scope.identity, f"The corpus in {folder}")
        require_same_settings(folder, stored["settings"], settings)

    settings |= _describe(sources, check)
    manifest = {"model": asdict(scope.identity), "settings": settings}
    with output_folder(folder, LAYOUT, manifest, require_same=require_same):
        shards = _write_shards(folder, sources, settings, make)
        FORMAT.save_manifest(folder / LAYOUT.manifest, manifest | {"shards": shards})
    return Corpus(folder)


def _describe(sources: Iterable[Source], check: Callable[[Source], None]) -> dict[str, Any]:
    """Count and hash the sources, and refuse a bad one before any work is done."""
    digest, count = hashlib.sha256(), 0
    for source in sources:
        count += 1
        try:
            check(source)
        except ParascopeError as error:
            cause = str(error).replace("Input 0", "It")
            raise ParascopeError(f"Document {count}, {source!r:.60}: {cause}") from None
        digest.update(json.dumps(source).encode())
    if not count:
        raise ParascopeError("There are no prompts or texts. Pass at least one.")
    return {"documents": count, "sources": digest.hexdigest()[:16]}


def _write_shards(
    folder: Path,
    sources: Iterable[Source],
    settings: dict[str, Any],
    make: Callable[[list[Any], int], tuple[list[Document], Activations]],
) -> list[dict[str, int]]:
    """Make the shards that are missing, and give every file's size."""
    size, remaining, rank, count = settings["shard_size"], iter(sources), processes.rank(), processes.count()
    with processes.alone(), tqdm(total=settings["documents"], desc="corpus", unit="document", smoothing=0) as bar:
        for shard, batch in enumerate(iter(lambda: list(islice(remaining, size)), [])):
            texts, tensors = _files(folder, shard)
            if shard % count != rank or _is_whole(texts, tensors, len(batch)):
                bar.total -= len(batch)  # so that the time left is judged from new work only
            else:
                tensors.unlink(missing_ok=True)  # written last, it must never outlive the texts that it is for
                first = shard * size
                documents, acts = make(batch, first)
                write_json_lines(texts, ({"index": first + n} | own.to_dict() for n, own in enumerate(documents)))
                rows = [replace(row, document=first + row.document) for row in acts.rows]
                replace(acts, rows=rows, documents={}).save(tensors)
                bar.update(len(batch))
    processes.wait()
    shards = range(-(-settings["documents"] // size))
    return [{path.name: path.stat().st_size for path in _files(folder, shard)} for shard in shards]


def _files(folder: Path, shard: int) -> tuple[Path, Path]:
    return shard_path(folder, shard, ".jsonl"), shard_path(folder, shard, ".safetensors")


def _is_whole(texts: Path, tensors: Path, documents: int) -> bool:
    """A shard that was damaged after it was written, as by a broken copy, is made again."""
    try:
        Activations.load(tensors, sites=[])
        return texts.read_bytes().count(b"\n") == documents
    except (ParascopeError, FileNotFoundError):
        return False
