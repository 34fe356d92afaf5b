"""A corpus on disk: documents and the activations at their boundaries, read one shard at a time."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from ..errors import ParascopeError
from ..files.formats import Format
from ..files.hashing import digest, tensor_hash
from ..files.outputs import Layout, Manifest
from ..hooks.activations import Activations
from ..hooks.identity import ModelIdentity, require_sites
from ..text.boundaries import BoundaryRule
from ..text.documents import Document
from .splits import Split, SplitRule, text_key

FORMAT = Format("corpus", 2)
LAYOUT = Layout(FORMAT, "manifest.json", ("shard-[0-9]*.jsonl", "shard-[0-9]*.safetensors", "shard-[0-9]*.json"))


def shard_path(folder: Path, shard: int, suffix: str) -> Path:
    return folder / f"shard-{shard:05d}{suffix}"


def stored_sites(folder: Path) -> list[str]:
    """Of the corpus that has been begun in this folder, if one has."""
    path = folder / LAYOUT.manifest
    return FORMAT.load_manifest(path)["settings"]["sites"] if path.exists() else []


def stored_digest(manifest: Manifest) -> str:
    """Version 1 stored none, and knew a corpus by its model and settings."""
    return manifest.get("digest") or digest([manifest["model"]["fingerprint"], manifest["settings"]])[:16]


@dataclass(frozen=True)
class ShardHashes:
    """A hash for each part of a shard, so that a reader checks only what it reads."""

    texts: str
    rows: str
    sites: str
    """One for each site of the corpus, in order, between spaces."""

    @classmethod
    def of(cls, texts: bytes, acts: Activations, sites: Sequence[str]) -> Self:
        rows = digest([[row.document, row.positions, row.paragraph] for row in acts.rows])
        hashes = " ".join(tensor_hash(acts[site]) if site in acts.tensors else "-" for site in sites)
        return cls(hashlib.sha256(texts).hexdigest()[:16], rows[:16], hashes)

    def includes(self, read: Self) -> bool:
        pairs = zip(self.sites.split(), read.sites.split(), strict=True)
        return (self.texts, self.rows) == (read.texts, read.rows) and all(new in (old, "-") for old, new in pairs)


def read_shard(
    folder: Path, shard: int, settings: Manifest, expected: ShardHashes | None, sites: Sequence[str]
) -> tuple[Activations, ShardHashes]:
    """A shard with all its documents, and the hashes of what was read. A damaged or misplaced one is refused."""
    path = shard_path(folder, shard, ".safetensors")
    damaged = ParascopeError(
        f"Shard {shard} of {folder} is damaged, or belongs elsewhere. Run the corpus command again to remake it."
    )
    try:
        texts = shard_path(folder, shard, ".jsonl").read_bytes()
        documents = {record.pop("index"): Document.from_dict(record) for record in map(json.loads, texts.splitlines())}
        acts = Activations.load(path, [])
        acts = replace(Activations.load(path, sites) if sites and acts.rows else acts, documents=documents)
        found = ShardHashes.of(texts, acts, settings["sites"])
        is_sound = expected.includes(found) if expected else _is_consistent(acts, shard, settings)
    except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
        raise damaged from error
    if not is_sound:
        raise damaged
    return acts, found


def _is_consistent(acts: Activations, shard: int, settings: Manifest) -> bool:
    """All that can be checked of a shard of version 1, which has no hashes."""
    numbers = range(settings["documents"])[shard * settings["shard_size"] :][: settings["shard_size"]]
    boundaries = {
        (number, index, paragraph.boundary)
        for number, document in acts.documents.items()
        for index, paragraph in enumerate(document.paragraphs)
    }
    rows = {(row.document, row.paragraph, row.position) for row in acts.rows}
    only_first_lack_rows = all(index == 0 for _, index, _ in boundaries - rows)
    return list(acts.documents) == list(numbers) and rows <= boundaries and only_first_lack_rows


class Corpus:
    """A finished corpus folder. No text is in two splits, and documents with the same prompt are never in two.

    Args:
        folder: Where `write_corpus` or `parascope-tl corpus` wrote it.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.manifest = FORMAT.load_manifest(self.folder / LAYOUT.manifest)
        if "shards" not in self.manifest:
            raise ParascopeError(f"The corpus in {folder} is unfinished. Run the same command again to resume it.")
        self.model = ModelIdentity(**self.manifest["model"])
        self.settings = self.manifest["settings"]
        self.sites: list[str] = self.settings["sites"]
        self.boundary = BoundaryRule(**self.settings["boundary"])
        self.n_shards = len(self.manifest["shards"])
        for sizes in self.manifest["shards"]:
            for name, size in sizes.items():
                path = self.folder / name
                if not path.is_file() or path.stat().st_size != size:
                    raise ParascopeError(f"{path} is missing or truncated. Run the corpus command again to remake it.")

    @property
    def digest(self) -> str:
        """A hash of the model, the settings and the content of every shard."""
        return stored_digest(self.manifest)

    @property
    def cache_key(self) -> str:
        """All of the corpus that a stored result depends on."""
        return self.digest

    def split_of(self, document: Document) -> Split | None:
        """The split that a document is in, or None if it is left out because a held-out document has its text.

        Args:
            document: One of this corpus.
        """
        return self._split_rule.split_of(document)

    @property
    def leaves_out_documents(self) -> bool:
        """Whether `split_of` is None for any document."""
        return self._split_rule.by == "prompt" and bool(self._split_rule.exceptions)

    def require_unseen(self, held_out: float, artefact: str, seen_texts: str | None = None) -> None:
        """Refuse to test here something that may have been trained on this corpus's test documents.

        Args:
            held_out: The test share of the corpus that it was trained on. Splits are ranges of one hash, so a smaller
                share means that some test documents here were training documents there.
            artefact: Its name, for the message.
            seen_texts: That corpus's `seen_texts`, if they were kept.
        """
        if held_out < self.settings["test"]:
            raise ParascopeError(
                f"{artefact} was trained with test={held_out}, so it may have seen test documents of {self.folder}, "
                f"which has test={self.settings['test']}. Train it on this corpus."
            )
        seen = set((seen_texts or "").split())
        # Two runs of a model may well write the same short reply, and that is no leak.
        given = (document for document in self.documents("test") if document.finish is None) if seen else ()
        if count := sum(text_key(document.text) in seen for document in given):
            raise ParascopeError(
                f"{artefact} was trained on {count} of the test texts of {self.folder}. Train it on this corpus."
            )

    @cached_property
    def seen_texts(self) -> str:
        """A short hash of each training and validation text, between spaces."""
        seen = (document for document in self.documents() if self.split_of(document) in ("train", "validation"))
        return " ".join(sorted({text_key(document.text) for document in seen}))

    def empty_split(self, split: Split) -> ParascopeError:
        """The error for a split that has no paragraphs.

        Args:
            split: That split.
        """
        if part := self.settings.get("part"):
            return ParascopeError(
                f"The corpus in {self.folder} has no {split} paragraphs of the {part}. Reasoning needs thinking on, "
                "and an answer needs enough tokens to get past the reasoning. Otherwise use more prompts."
            )
        return ParascopeError(
            f"The corpus in {self.folder} has no {split} paragraphs. Documents that share a prompt or a text stay "
            "together, so use more different prompts and texts, or other test and validation shares."
        )

    def documents(self, split: Split | None = None) -> Iterator[Document]:
        """The documents, in order.

        Args:
            split: 'train', 'validation' or 'test'; by default all.
        """
        for shard in range(self.n_shards):
            documents = self._read(shard, []).documents.values()
            yield from (document for document in documents if self._is_in(split, document))

    def shard(self, shard: int, split: Split | None = None, sites: Sequence[str] | None = None) -> Activations:
        """One shard's rows, with their documents. What is read is checked against its hash.

        Args:
            shard: Its number, from 0 to below `n_shards`.
            split: 'train', 'validation' or 'test'; by default all.
            sites: The sites to read, by default all. With an empty list, no activations are read.
        """
        sites = self.sites if sites is None else sites
        require_sites(sites, self.sites, "The reader", f"the corpus in {self.folder}")
        acts = self._read(shard, sites)
        chosen = {index for index, document in acts.documents.items() if self._is_in(split, document)}
        return acts[[place for place, row in enumerate(acts.rows) if row.document in chosen]]

    def shards(self, split: Split | None = None, sites: Sequence[str] | None = None) -> Iterator[Activations]:
        """Each shard that has rows in the split, one at a time.

        Args:
            split: 'train', 'validation' or 'test'; by default all.
            sites: The sites to read, by default all.
        """
        return filter(len, (self.shard(shard, split, sites) for shard in range(self.n_shards)))

    def take(
        self, split: Split | None, documents: int | None = None, sites: Sequence[str] | None = None
    ) -> Activations:
        """A split's rows, all in memory.

        Args:
            split: 'train', 'validation' or 'test', or None for all.
            documents: How many of its first documents to take, by default all.
            sites: The sites to read, by default all.
        """
        parts, left = [], documents
        for acts in self.shards(split, sites):
            kept = set(list(acts.documents)[:left])
            parts.append(acts[[place for place, row in enumerate(acts.rows) if row.document in kept]])
            if left is not None and (left := left - len(kept)) == 0:
                break
        if not parts:
            raise self.empty_split(split or "test")
        return Activations.concatenate(parts)

    @cached_property
    def _split_rule(self) -> SplitRule:
        if "splits" in self.manifest:
            return SplitRule(**self.manifest["splits"])
        return SplitRule.fit(self.documents(), self.settings)  # version 1 stored none

    def _is_in(self, split: Split | None, document: Document) -> bool:
        return split is None or self.split_of(document) == split

    def _read(self, shard: int, sites: Sequence[str]) -> Activations:
        if not 0 <= shard < self.n_shards:
            raise ParascopeError(f"The corpus in {self.folder} has the shards 0 to {self.n_shards - 1}, not {shard}.")
        hashes = ShardHashes(**self.manifest["hashes"][shard]) if "hashes" in self.manifest else None
        acts, _ = read_shard(self.folder, shard, self.settings, hashes, sites)
        acts.model.require(self.model, f"Shard {shard} of {self.folder}")
        return acts

    def __len__(self) -> int:
        return self.settings["documents"]

    def __repr__(self) -> str:
        return f"Corpus({str(self.folder)!r}, {len(self)} documents by {self.model.name})"
