"""Captured vectors, with the place that each came from."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self, overload

import einops
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import ParascopeError
from ..files.formats import Format
from ..files.outputs import Manifest
from ..text.documents import Document, Paragraph
from .identity import ModelIdentity, require_sites, summarise_sites

FORMAT = Format("activations", 2)


@dataclass(frozen=True)
class Row:
    document: int
    """The index of the input that was captured."""
    positions: tuple[int, ...]
    paragraph: int | None = None
    """The paragraph that the token after the last position belongs to, or leads up to."""

    @property
    def position(self) -> int:
        return self.positions[-1]


@dataclass(frozen=True, repr=False, eq=False)
class Activations:
    """`acts[site]` is a tensor. Any other index, rows or a list of sites or both, gives Activations."""

    tensors: dict[str, Float[Tensor, "row position ..."]]
    rows: list[Row]
    model: ModelIdentity
    documents: dict[int, Document] = field(default_factory=dict)
    """The Documents that the rows refer to, if Documents were captured."""

    @property
    def sites(self) -> list[str]:
        return list(self.tensors)

    @property
    def values(self) -> Float[Tensor, "row site width"]:
        shapes = {tuple(tensor.shape[1:]) for tensor in self.tensors.values()}
        widths = {int(np.prod(shape[1:])) for shape in shapes}
        if len(widths) != 1 or any(shape[0] != 1 for shape in shapes):
            raise ParascopeError(
                f"`values` needs one position and equal widths, but the rows have the shapes {sorted(shapes)}. "
                "Take one site with acts[site], or several of one width with acts[[site, ...]]."
            )
        flat = [einops.rearrange(tensor, "row 1 ... -> row (...)") for tensor in self.tensors.values()]
        return einops.rearrange(flat, "site row width -> row site width")

    @property
    def paragraphs(self) -> list[Paragraph]:
        """The true paragraph of each row."""
        return [document.paragraphs[index] for document, index in self.sources]

    @property
    def sources(self) -> list[tuple[Document, int]]:
        """Each row's document, and the index of its paragraph there."""
        sources = [(self.documents[r.document], r.paragraph) for r in self.rows if r.paragraph is not None]
        if len(sources) != len(self):
            raise ParascopeError(
                "Some rows have no paragraph after them. Capture Documents from scope.write or scope.read "
                "at their boundaries."
            )
        return sources

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, key: str) -> Float[Tensor, "row position ..."]: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: int | slice | Sequence[Any] | Tensor | np.ndarray) -> Self: ...
    def __getitem__(self, key: Any) -> Tensor | Self:
        if isinstance(key, str):
            require_sites([key], self.sites, "The index", "this Activations")
            return self.tensors[key]
        if isinstance(key, tuple) and len(key) == 2 and _names_sites(key[1]):
            return self.select(key[1])[key[0]]
        return self.select(key) if _names_sites(key) else self._take(key)

    def select(self, sites: str | Sequence[str]) -> Self:
        """Keep the sites with these names or patterns, in this order."""
        names = []
        for wanted in [sites] if isinstance(sites, str) else sites:
            names += [site for site in self.sites if fnmatchcase(site, wanted)] or [wanted]
        require_sites(names, self.sites, "The selection", "this Activations")
        return replace(self, tensors={name: self.tensors[name] for name in names})

    def _take(self, key: Any) -> Self:
        key = key.tolist() if isinstance(key, Tensor) else key
        indices = np.atleast_1d(np.arange(len(self))[key]).tolist()
        rows = [self.rows[index] for index in indices]
        return replace(
            self,
            tensors={site: tensor[indices] for site, tensor in self.tensors.items()},
            rows=rows,
            documents={r.document: self.documents[r.document] for r in rows if r.document in self.documents},
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join rows that have the same sites. Parts from separate captures get new document numbers."""
        first = parts[0]
        rows: list[Row] = []
        documents: dict[int, Document] = {}
        for part in parts:
            part.model.require(first.model, "A part of these activations")
            taken = {row.document for row in rows}
            same = {index for index, own in part.documents.items() if documents.get(index) == own}
            shift = max(taken) + 1 if taken & {row.document for row in part.rows} - same else 0
            rows += [replace(row, document=row.document + shift) for row in part.rows]
            documents |= {index + shift: document for index, document in part.documents.items()}
        tensors = {site: torch.cat([part[site] for part in parts]) for site in first.sites}
        return cls(tensors, rows, first.model, documents)

    def save(self, path: str | Path) -> None:
        manifest = {
            "model": asdict(self.model),
            "sites": self.sites,
            "rows": [asdict(row) for row in self.rows],
            "documents": {index: document.to_dict() for index, document in self.documents.items()},
        }
        FORMAT.save(path, self.tensors, manifest)

    @classmethod
    def load(cls, path: str | Path, sites: Sequence[str] | None = None) -> Self:
        """Open a saved file, memory-mapped; with `sites`, only those."""
        with FORMAT.open(path) as (file, manifest):
            sites = manifest["sites"] if sites is None else sites
            require_sites(sites, manifest["sites"], "The reader", str(path))
            return cls._from_manifest({site: file.get_tensor(site) for site in sites}, manifest)

    @classmethod
    def _from_manifest(cls, tensors: dict[str, Tensor], manifest: Manifest) -> Self:
        return cls(
            tensors,
            [Row(row["document"], tuple(row["positions"]), row["paragraph"]) for row in manifest["rows"]],
            ModelIdentity(**manifest["model"]),
            {int(index): Document.from_dict(fields) for index, fields in manifest["documents"].items()},
        )

    def __repr__(self) -> str:
        return f"Activations({len(self)} rows of {self.model.name} at {summarise_sites(self.sites)})"


def _names_sites(key: Any) -> bool:
    return isinstance(key, str) or (isinstance(key, list | tuple) and bool(key) and isinstance(key[0], str))
