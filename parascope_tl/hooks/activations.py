"""Captured vectors, with the place that each came from."""

import html
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import einops
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import ParascopeError
from ..files.formats import Format
from ..files.outputs import Manifest
from ..text.documents import Document, Paragraph
from .identity import OPAQUE, ModelIdentity, require_sites, summarise_sites

if TYPE_CHECKING:
    from ..scope import Scope

FORMAT = Format("activations", 2)


@dataclass(frozen=True)
class Row:
    """Where one row of Activations came from.

    Args:
        document: The index of the input that was captured.
        positions: The tokens of that input.
        paragraph: The paragraph that the token after the last position belongs to, or leads up to.
    """

    document: int
    positions: tuple[int, ...]
    paragraph: int | None = None

    @property
    def position(self) -> int:
        """The last of the positions."""
        return self.positions[-1]


@dataclass(frozen=True, repr=False, eq=False)
class Activations:
    """Vectors at some sites of a model, in rows that know where they came from.

    `acts[site]` is a tensor. Any other index, rows or a list of sites or both, gives Activations. They can be
    multiplied or divided by a number, and added or subtracted, row by row or against a single row. Those results
    are in float32, and keep the rows and documents of the left operand, or of the one that has more rows.
    A model's activations can also be subtracted from its fine-tune's at the same positions.

    Args:
        tensors: Each site's vectors, in the shape of its hook point after a row and a position axis.
        rows: Where each row came from.
        model: The model that made them, and the edits that it ran under.
        documents: The Documents that the rows refer to, if Documents were captured.
        is_difference: Whether they came from subtracting states. An oracle reads those as directions.
    """

    tensors: dict[str, Float[Tensor, "row position ..."]]
    rows: list[Row]
    model: ModelIdentity
    documents: dict[int, Document] = field(default_factory=dict)
    is_difference: bool = False

    __array_ufunc__ = None  # so that a numpy number scales these, and does not take them for a sequence

    @classmethod
    def from_tensors(cls, scope: "Scope", tensors: Mapping[str, Tensor]) -> Self:
        """Vectors of your own, such as steering directions, as input for decoders and oracles.

        Args:
            scope: The model whose space they are in.
            tensors: By hook name, one token's activation, or that after a row axis, or after a row and a position axis.
        """
        if not isinstance(tensors, Mapping) or not tensors:
            raise ParascopeError("Pass a dict from hook names to tensors, such as {'blocks.3.hook_resid_post': v}.")
        example = scope.capture([[scope.codec.start]], list(tensors), at=0, progress=False)
        shaped = {site: _with_axes(site, given, example[site].shape[2:]) for site, given in tensors.items()}
        if len(sizes := {tuple(tensor.shape[:2]) for tensor in shaped.values()}) > 1:
            raise ParascopeError(f"Every site needs the same numbers of rows and positions, not {sorted(sizes)}.")
        rows, positions = sizes.pop()
        return cls(shaped, [Row(row, tuple(range(positions))) for row in range(rows)], _derived(example.model))

    @property
    def sites(self) -> list[str]:
        """The hook names that it holds."""
        return list(self.tensors)

    @property
    def values(self) -> Float[Tensor, "row site width"]:
        """All the vectors in one tensor. That needs one position a row, and sites of equal width."""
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
        """Keep some of the sites.

        Args:
            sites: Names or patterns, in the order wanted.
        """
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
        """Join rows that have the same sites. Parts from separate captures get new document numbers.

        Args:
            parts: Activations of one model.
        """
        if not parts:
            raise ParascopeError("There are no activations to join. Pass at least one part.")
        if len({part.is_difference for part in parts}) > 1:
            raise ParascopeError("Some of these activations are differences and some are states. Join one kind.")
        model, next_free = parts[0].model, 0
        rows: list[Row] = []
        documents: dict[int, Document] = {}
        taken: set[int] = set()
        for part in parts:
            part.model.require(model, "A part of these activations")
            model = model if part.model.edits == model.edits else _derived(model)
            numbers = {row.document for row in part.rows}
            same = {index for index, document in part.documents.items() if documents.get(index) == document}
            shift = 0 if taken.isdisjoint(numbers - same) else next_free
            rows += [replace(row, document=row.document + shift) for row in part.rows]
            documents.update((index + shift, document) for index, document in part.documents.items())
            taken.update(number + shift for number in numbers)
            next_free = max(next_free, max(numbers, default=-1) + shift + 1)
        tensors = {site: torch.cat([part[site] for part in parts]) for site in parts[0].sites}
        return cls(tensors, rows, model, documents, parts[0].is_difference)

    def by_input(self) -> list[Self]:
        """For each captured input, one row that holds all its rows' positions. An oracle reads each as a whole."""
        places: dict[int, list[int]] = {}
        for place, row in enumerate(self.rows):
            places.setdefault(row.document, []).append(place)
        return [self._joined(chosen) for chosen in places.values()]

    def _joined(self, places: list[int]) -> Self:
        acts = self._take(places)
        row = replace(acts.rows[-1], positions=tuple(position for row in acts.rows for position in row.positions))
        pattern = "row position ... -> 1 (row position) ..."
        return replace(acts, tensors={site: einops.rearrange(acts[site], pattern) for site in self.sites}, rows=[row])

    def mean(self) -> Self:
        """One row, in float32, that holds the mean of the rows and belongs to no document."""
        if not self.rows:
            raise ParascopeError("There are no rows to average. Select at least one.")
        means = self._map(lambda site: einops.reduce(self[site].float(), "row ... -> 1 ...", "mean"))
        return replace(means, rows=[Row(0, tuple(range(len(self.rows[0].positions))))], documents={})

    def __add__(self, other: Self) -> Self:
        return self._combine(other, operator.add) if isinstance(other, Activations) else NotImplemented

    def __sub__(self, other: Self) -> Self:
        return self._combine(other, operator.sub) if isinstance(other, Activations) else NotImplemented

    def __mul__(self, factor: float) -> Self:
        if not isinstance(factor, Real | Tensor):
            return NotImplemented
        return self._map(lambda site: self[site].float() * float(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Self:
        return self * (1 / divisor)

    def __neg__(self) -> Self:
        return self * -1

    def _map(self, make: Callable[[str], Tensor]) -> Self:
        return replace(self, tensors={site: make(site) for site in self.sites}, model=_derived(self.model))

    def _combine(self, other: Self, operation: Callable[[Any, Any], Any]) -> Self:
        places = [[row.positions for row in acts.rows] for acts in (self, other)]
        compares_models = operation is operator.sub and places[0] == places[1]
        may_differ = compares_models or self.is_difference or other.is_difference
        if not may_differ or self.model.processing != other.model.processing:
            other.model.require(self.model, "One of these activations")
        shapes = [{site: tensor.shape[1:] for site, tensor in acts.tensors.items()} for acts in (self, other)]
        if shapes[0] != shapes[1] or (len(self) != len(other) and 1 not in (len(self), len(other))):
            raise ParascopeError(
                f"{self} and {other} do not fit. Select the same sites and positions, and as many rows or a single one."
            )
        longer = other if len(self) == 1 and len(other) != 1 else self
        result = longer._map(lambda site: operation(self[site].float(), other[site].to(self[site].device).float()))
        states = operation(int(not self.is_difference), int(not other.is_difference))
        return replace(result, is_difference=states == 0)

    def save(self, path: str | Path) -> None:
        """Write the vectors, rows and documents to one safetensors file.

        Args:
            path: A new file, or one of activations to replace.
        """
        manifest = {
            "model": asdict(self.model),
            "sites": self.sites,
            "rows": [asdict(row) for row in self.rows],
            "documents": {index: document.to_dict() for index, document in self.documents.items()},
            "is_difference": self.is_difference,
        }
        FORMAT.save(path, self.tensors, manifest)

    @classmethod
    def load(cls, path: str | Path, sites: Sequence[str] | None = None) -> Self:
        """Open a saved file, memory-mapped.

        Args:
            path: A file that `save` wrote.
            sites: The sites to read, by default all.
        """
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
            manifest.get("is_difference", False),
        )

    def _sites_by_shape(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for site, tensor in self.tensors.items():
            groups.setdefault(f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}", []).append(site)
        return groups

    def _title(self) -> str:
        rows = "1 row" if len(self) == 1 else f"{len(self)} rows"
        kind = ", a difference" if self.is_difference else ", edited" if self.model.edits else ""
        return f"{rows} of {self.model.name}{kind}"

    def __repr__(self) -> str:
        groups = [f"{shape} at {summarise_sites(sites)}" for shape, sites in self._sites_by_shape().items()]
        return f"Activations({'; '.join([self._title(), *groups])})"

    def _repr_html_(self) -> str:
        lines = "".join(
            f"<details><summary><code>{shape}</code> at {html.escape(summarise_sites(sites))}</summary>"
            f"<pre>{html.escape(chr(10).join(sites))}</pre></details>"
            for shape, sites in self._sites_by_shape().items()
        )
        title = f"<b>Activations</b>: {html.escape(self._title())}. Shapes are (row, position, ...)."
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{lines}</div>'


def _derived(model: ModelIdentity) -> ModelIdentity:
    """Of vectors that no one run of the model gives again."""
    return replace(model, edits=OPAQUE)


def _with_axes(site: str, given: Tensor, shape: torch.Size) -> Float[Tensor, "row position ..."]:
    tensor = torch.as_tensor(given).detach().cpu()
    leading = tensor.ndim - len(shape)
    if leading not in (0, 1, 2) or tensor.shape[leading:] != shape or not tensor.numel():
        raise ParascopeError(
            f"A token's activation at {site} has the shape {tuple(shape)}, and this tensor {tuple(tensor.shape)}. "
            "Pass that shape, alone or after a row axis, or after a row and a position axis."
        )
    if not tensor.isfinite().all():
        raise ParascopeError(f"The tensor for {site} holds NaN or infinity. Check where it was computed.")
    pattern = ("... -> 1 1 ...", "row ... -> row 1 ...", "... -> ...")[leading]
    return einops.rearrange(tensor.float(), pattern)


def _names_sites(key: Any) -> bool:
    return isinstance(key, str) or (isinstance(key, list | tuple) and bool(key) and isinstance(key[0], str))
