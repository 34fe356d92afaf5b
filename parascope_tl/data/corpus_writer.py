"""Making a corpus, shard by shard, so that a stopped run resumes and memory stays flat."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from .. import processes
from ..defaults import DOCUMENT_TOKENS, TEST_SHARE, VALIDATION_SHARE
from ..errors import ParascopeError, require_positive
from ..files.atomic import write_json_lines
from ..files.formats import Format
from ..files.hashing import digest
from ..files.outputs import Manifest, output_folder, require_same_settings
from ..hooks.activations import Activations
from ..hooks.hook_points import Layers, Sites, probe_sites
from ..hooks.identity import ModelIdentity
from ..scope import Scope
from ..text.codec import Prompt, is_conversation
from ..text.documents import Document, Part, require_part
from .corpus import FORMAT, LAYOUT, Corpus, ShardHashes, read_shard, shard_path, stored_digest
from .splits import SplitRule

Source = Prompt | tuple[Prompt, str]
"""A prompt or conversation for the model to answer, or one with the text that answers it."""

_Make = Callable[[list[Any], int], tuple[list[Document], Activations]]
"""Gives the documents and activations of a batch of sources, from the batch and the number of its first."""

_RECEIPT = Format("shard receipt", 1)


def write_corpus(
    scope: Scope,
    sources: Iterable[Source],
    folder: str | Path,
    *,
    sites: Sites = None,
    layers: Layers = None,
    chat: bool | None = None,
    thinking: bool | None = None,
    part: Part | None = None,
    max_tokens: int = DOCUMENT_TOKENS,
    temperature: float = 0.3,
    seed: int = 0,
    test: float = TEST_SHARE,
    validation: float = VALIDATION_SHARE,
    shard_size: int = 256,
) -> Corpus:
    """Write or read each document, and store it with the activations at its boundaries.

    The same call again resumes a stopped run, and remakes any shard that is damaged.

    Args:
        scope: The model, with any hooks now on it.
        sources: Prompts or conversations for the model to answer, or pairs of one and its text. They are passed over
            twice, so a one-off iterator is first read into memory.
        folder: Where the corpus goes.
        sites: The hook points to store; by default the attention and MLP outputs that a probe reads.
        layers: The layers at which to store them.
        chat: Whether prompts go through the chat template. By default they do if the model has one.
        thinking: Whether the model reasons before it answers. By default as the Scope says.
        part: Store activations only before the paragraphs of the "reasoning" or of the "answer". By default both.
        max_tokens: The most tokens that the model writes for a prompt.
        temperature: The temperature at which it writes.
        seed: The seed of its writing.
        test: The share of the documents that is held out for testing.
        validation: The share that is held out for choosing settings.
        shard_size: The documents in a shard, which is the most that a stopped run loses.
    """
    require_positive(shard_size=shard_size, max_tokens=max_tokens)
    if min(test, validation) < 0 or test + validation >= 1:
        raise ParascopeError(f"The shares test={test} and validation={validation} must leave some for training.")
    if isinstance(sources, str | Path) or is_conversation(sources):
        raise ParascopeError("Pass a list of prompts, not one prompt or a path. read_prompts(path) reads a file.")
    require_part(part)
    folder, model = Path(folder), scope.identify(reread=True)
    sources = list(sources) if isinstance(sources, Iterator) else sources
    names = probe_sites(scope.hook_points, layers) if sites is None else scope.sites(sites, layers)
    chat = scope.has_chat_template if chat is None else chat
    sampling: dict[str, Any] = {"chat": chat, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    thinking = scope.thinking if thinking is None else thinking
    writing = sampling | {"thinking": thinking}
    settings = {
        "sites": names,
        "boundary": asdict(scope.boundary),
        "sampling": sampling,
        "thinking": thinking,
        "part": part,
        "dtype": str(scope.dtype),
        "test": test,
        "validation": validation,
        "shard_size": shard_size,
        **_describe(sources, partial(_tokens_of, scope, writing)),
    }

    def require_same(stored: Manifest) -> None:
        ModelIdentity(**stored["model"]).require_same_edits(model, f"The corpus in {folder}")
        earlier = {"thinking": False, "part": None} | stored["settings"]  # version 1 stored fewer settings
        require_same_settings(folder, earlier, {name: settings.get(name) for name in earlier})

    manifest = {"model": asdict(model), "settings": settings}
    with output_folder(folder, LAYOUT, manifest, require_same=require_same) as stored:
        _Writer(folder, stored or manifest, partial(_make, scope, names, writing, part)).write(sources)
    return Corpus(folder)


def _is_prompt(source: Any) -> bool:
    return isinstance(source, str) or is_conversation(source)


def _read(scope: Scope, writing: dict[str, Any], prompt: Prompt, text: str) -> Document:
    return scope.read(prompt, text, chat=writing["chat"] and bool(prompt), thinking=writing["thinking"])


def _tokens_of(scope: Scope, writing: dict[str, Any], source: Any) -> list[int]:
    is_pair = isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[1], str)
    if not _is_prompt(prompt := source[0] if is_pair else source):
        raise ParascopeError("It is neither a prompt nor a pair of a prompt and its text. Pass strings or messages.")
    if not writing["chat"] and (is_conversation(prompt) or writing["thinking"]):
        raise ParascopeError("Conversations and thinking need a chat template. Use a chat model, and leave `chat` on.")
    if is_pair:
        return _read(scope, writing, *source).tokens
    tokens = scope.prompt_tokens(prompt, writing["chat"], writing["thinking"])
    return scope.to_tokens([tokens], writing["max_tokens"])[0]


def _make(
    scope: Scope, sites: list[str], writing: dict[str, Any], part: Part | None, batch: list[Any], first: int
) -> tuple[list[Document], Activations]:
    if _is_prompt(batch[0]):
        documents, acts = scope.write_and_capture(batch, sites, first_row=first, **writing)
    else:
        documents = [_read(scope, writing, *source) for source in batch]
        acts = scope.capture(documents, sites)
        # With no prompt, a first paragraph follows the start token alone, which is the same in every document.
        acts = acts[[place for place, row in enumerate(acts.rows) if documents[row.document].prompt or row.paragraph]]
    return documents, acts[[paragraph.part == part for paragraph in acts.paragraphs]] if part and len(acts) else acts


def _describe(sources: Iterable[Source], tokens_of: Callable[[Source], list[int]]) -> dict[str, Any]:
    """Count and hash the sources, and refuse a bad one before any work is done.

    The hash of their tokens changes with the tokenizer, the chat template or the date in it.
    """
    texts, tokens, count, kinds = hashlib.sha256(), hashlib.sha256(), 0, set()
    for count, source in enumerate(sources, start=1):
        try:
            tokens.update(json.dumps(tokens_of(source)).encode())
        except ParascopeError as error:
            cause = str(error).replace("Input 0", "It")
            raise ParascopeError(f"Document {count}, {source!r:.60}: {cause}") from None
        texts.update(json.dumps(source).encode())
        kinds.add("prompt" if _is_prompt(source) else "text")
    if not count:
        raise ParascopeError("There are no prompts or texts. Pass at least one.")
    if len(kinds) > 1:
        raise ParascopeError("Some sources are prompts and some are (prompt, text) pairs. Make a corpus of each kind.")
    hashes = {"sources": texts.hexdigest()[:16], "tokens": tokens.hexdigest()[:16]}
    return {"documents": count, "split_by": kinds.pop(), **hashes}


@dataclass(frozen=True)
class _Writer:
    """Until the manifest takes over all shards' hashes at the end, each new shard has them in a receipt."""

    folder: Path
    manifest: Manifest
    make: _Make

    @property
    def settings(self) -> Manifest:
        return self.manifest["settings"]

    def write(self, sources: Iterable[Source]) -> None:
        found = dict(processes.joined(self._write_share(sources)))
        hashes = [found[shard] for shard in range(len(found))]
        receipts = list(self.folder.glob(LAYOUT.files[-1]))
        processes.wait()
        if receipts or hashes != self.manifest.get("hashes"):
            # A finished corpus of version 1 that only gains its hashes is still the one that decoders were trained on.
            is_same = "shards" in self.manifest and hashes == self.manifest.get("hashes", None if receipts else hashes)
            self._finish(hashes, stored_digest(self.manifest) if is_same else digest([self._job, hashes])[:16])
        processes.wait()
        for receipt in filter(_RECEIPT.wrote, receipts if processes.rank() == 0 else ()):
            receipt.unlink()

    @property
    def _job(self) -> str:
        model = self.manifest["model"]
        return digest([model.get("checksum") or model["fingerprint"], model.get("edits"), self.settings])[:16]

    def _write_share(self, sources: Iterable[Source]) -> list[tuple[int, dict[str, str]]]:
        """Keep or make each of this process's shards, and give its number and hashes."""
        size, remaining, rank, count = self.settings["shard_size"], iter(sources), processes.rank(), processes.count()
        found = []
        bar = tqdm(total=self.settings["documents"], desc="corpus", unit="document", smoothing=0)
        with processes.alone(), bar:
            for shard, batch in enumerate(iter(lambda: list(islice(remaining, size)), [])):
                is_mine = shard % count == rank
                hashes = self._check_shard(shard, batch) if is_mine else None
                if is_mine and not hashes:
                    hashes = self._write_shard(shard, batch)
                    bar.update(len(batch))
                else:
                    bar.total -= len(batch)  # so that the time left is judged from new work only
                found += [(shard, asdict(hashes))] if hashes else []
        return found

    def _check_shard(self, shard: int, batch: list[Any]) -> ShardHashes | None:
        """The shard's hashes, if it is there as it was written."""
        try:
            expected = self._recorded_hashes(shard)
            acts, hashes = read_shard(self.folder, shard, self.settings, expected, self.settings["sites"])
        except ParascopeError:
            return None
        if expected:
            return hashes
        # Only version 1 wrote shards with no record. Such a one is kept if its model and prompts are the corpus's.
        prompts = [source if _is_prompt(source) else source[0] for source in batch]
        has_prompts = prompts == [document.prompt for document in acts.documents.values()]
        has_model = acts.model.matches(ModelIdentity(**self.manifest["model"]))
        return hashes if "tokens" not in self.settings and has_prompts and has_model else None

    def _recorded_hashes(self, shard: int) -> ShardHashes | None:
        path = shard_path(self.folder, shard, ".json")
        receipt = _RECEIPT.load_manifest(path) if path.exists() else {}
        if receipt.get("for") == [self._job, shard]:
            return ShardHashes(**receipt["hashes"])
        return ShardHashes(**self.manifest["hashes"][shard]) if "hashes" in self.manifest else None

    def _write_shard(self, shard: int, batch: list[Source]) -> ShardHashes:
        texts, tensors, receipt = (shard_path(self.folder, shard, end) for end in (".jsonl", ".safetensors", ".json"))
        first = shard * self.settings["shard_size"]
        documents, acts = self.make(batch, first)
        acts = replace(acts, rows=[replace(row, document=first + row.document) for row in acts.rows], documents={})
        tensors.unlink(missing_ok=True)  # written last, it must never outlive the texts that it is for
        receipt.unlink(missing_ok=True)
        write_json_lines(texts, ({"index": index} | doc.to_dict() for index, doc in enumerate(documents, first)))
        hashes = ShardHashes.of(texts.read_bytes(), acts, self.settings["sites"])
        _RECEIPT.save_manifest(receipt, {"for": [self._job, shard], "hashes": asdict(hashes)})
        acts.save(tensors)
        return hashes

    def _finish(self, hashes: list[dict[str, str]], corpus_digest: str) -> None:
        shards = (
            read_shard(self.folder, n, self.settings, ShardHashes(**kept), [])[0] for n, kept in enumerate(hashes)
        )
        splits = SplitRule.fit((document for acts in shards for document in acts.documents.values()), self.settings)
        files = [[shard_path(self.folder, n, end) for end in (".jsonl", ".safetensors")] for n in range(len(hashes))]
        sizes = [{path.name: path.stat().st_size for path in pair} for pair in files]
        finished = {"digest": corpus_digest, "shards": sizes, "hashes": hashes, "splits": asdict(splits)}
        FORMAT.save_manifest(self.folder / LAYOUT.manifest, self.manifest | finished)
