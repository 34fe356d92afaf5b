"""What the commands share: turning their options into models and settings, and their tables into output."""

from pathlib import Path
from typing import Any

import pandas as pd

from ..decoders.autoencoder import Autoencoder
from ..decoders.trained import load_autoencoder
from ..errors import ParascopeError
from ..scope import Scope
from ..text.boundaries import BoundaryRule
from ..text.sampling import Sampling
from ..viz.terminal import without_escapes
from .options import Loading, Studying


def load_scope(options: Loading, model: str, boundary: str | BoundaryRule = "paragraph") -> Scope:
    chosen = {name: getattr(options, name) for name in ("device", "dtype", "device_map", "trust_remote_code")}
    return Scope.load(model, boundary=boundary, **chosen)


def open_autoencoder(options: Loading, name: str, scope: Scope | None = None) -> Autoencoder:
    return load_autoencoder(
        name, scope, options.device, dtype=options.dtype, trust_remote_code=options.trust_remote_code
    )


def sampling_of(options: Studying) -> dict[str, Any]:
    """The command's sampling settings, checked before any model is loaded."""
    names = ("samples", "max_tokens", "temperature", "seed")
    settings = {name: getattr(options, name) for name in names if hasattr(options, name)}
    Sampling.of(**settings)
    return settings


def print_table(table: pd.DataFrame) -> None:
    print(without_escapes(table.to_string(index=False, float_format="{:.3f}".format)))


def cache_beside(output: Path) -> Path:
    return output.parent / ".cache"


def require_json_lines(output: Path) -> None:
    if output.suffix.lower() != ".jsonl" or output.is_dir():
        raise ParascopeError(f"The output is JSON Lines, so name a file that ends in .jsonl, not {output}.")


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows for JSON, which has no NaN."""
    return table.astype(object).where(table.notna(), None).to_dict("records")
