"""A corpus on disk: documents and the activations at their boundaries, read one shard at a time."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ..errors import ParascopeError
from ..files.formats import Format
from ..files.hashing import digest
from ..files.outputs import Layout
from ..hooks.activations import Activations
from ..hooks.identity import ModelIdentity, require_sites
from ..text.boundaries import BoundaryRule
from ..text.documents import Document

FORMAT = Format("corpus", 1)
LAYOUT = Layout(FORMAT, "manifest.json", ("shard-*.jsonl", "shard-*.safetensors"))
Split = Literal["train", "validation", "test"]


def shard_path(folder: Path, shard: int, suffix: str) -> Path:
    return folder / f"shard-{shard:05d}{suffix}"


def split_of_key(key: str, test: float, validation: float) -> Split:
    place = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) / 2**64
    return "test" if place < test else "validation" if place < test + validation else "train"


def stored_sites(folder: Path) -> list[str]:
    """Of the corpus that has been begun in this folder, if one has."""
    path = folder / "manifest.json"
    return FORMAT.load_manifest(path)["settings"]["sites"] if path.exists() else []


class Corpus:
    """A finished corpus folder. Documents with the same prompt are always in the same split."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.manifest = FORMAT.load_manifest(self.folder / "manifest.json")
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
        """Tells this corpus from any other."""
        return digest([self.model.fingerprint, self.settings])[:16]

    def split_of(self, document: Document) -> Split:
        return split_of_key(document.prompt or document.text, self.settings["test"], self.settings["validation"])

    def require_unseen(self, held_out: float, artefact: str) -> None:
        """Splits are ranges of one hash, so a smaller test share means that some test prompts were trained on."""
        if held_out < self.settings["test"]:
            raise ParascopeError(
                f"{artefact} was trained with test={held_out}, so it may have seen test documents of {self.folder}, "
                f"which has test={self.settings['test']}. Train it on this corpus."
            )

    def empty_split(self, split: Split) -> ParascopeError:
        return ParascopeError(
            f"The corpus in {self.folder} has no {split} paragraphs. Documents are split by prompt, so use more "
            "different prompts, or other test and validation shares."
        )

    def documents(self, split: Split | None = None) -> Iterator[Document]:
        for shard in range(self.n_shards):
            yield from (own for own in self._documents(shard).values() if split in (None, self.split_of(own)))

    def shard(self, shard: int, split: Split | None = None, sites: Sequence[str] | None = None) -> Activations:
        """One shard's rows, with their documents. `sites=[]` reads no activations."""
        sites = self.sites if sites is None else sites
        require_sites(sites, self.sites, "The reader", f"the corpus in {self.folder}")
        documents = self._documents(shard)
        has_rows = any(document.paragraphs for document in documents.values())
        acts = Activations.load(shard_path(self.folder, shard, ".safetensors"), sites if has_rows else [])
        acts.model.require(self.model, f"Shard {shard} of {self.folder}")
        chosen = {index for index, document in documents.items() if split in (None, self.split_of(document))}
        rows = [place for place, row in enumerate(acts.rows) if row.document in chosen]
        return replace(acts, documents=documents)[rows]

    def shards(self, split: Split | None = None, sites: Sequence[str] | None = None) -> Iterator[Activations]:
        return filter(len, (self.shard(shard, split, sites) for shard in range(self.n_shards)))

    def take(self, split: Split, documents: int | None = None, sites: Sequence[str] | None = None) -> Activations:
        """The rows of the split's first `documents` documents, in memory."""
        parts, left = [], documents
        for acts in self.shards(split, sites):
            kept = set(list(acts.documents)[:left])
            parts.append(acts[[place for place, row in enumerate(acts.rows) if row.document in kept]])
            if left is not None and (left := left - len(kept)) == 0:
                break
        if not parts:
            raise self.empty_split(split)
        return Activations.concatenate(parts)

    def _documents(self, shard: int) -> dict[int, Document]:
        with shard_path(self.folder, shard, ".jsonl").open(encoding="utf-8") as lines:
            records = map(json.loads, lines)
            return {record.pop("index"): Document.from_dict(record) for record in records}

    def __len__(self) -> int:
        return self.settings["documents"]

    def __repr__(self) -> str:
        return f"Corpus({str(self.folder)!r}, {len(self)} documents by {self.model.name})"
