"""Finished work on disk, found again by what it was made from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from .. import processes
from .formats import Format
from .hashing import known_digest

FORMAT = Format("cache entry", 1)


class Cache:
    """Values that JSON holds, each under a hash of its key.

    A key must hold all that its value depends on: pass the Scope, decoder or activations themselves, and their
    content is hashed. A key with a part whose content cannot be known, such as a function, finds and keeps nothing.

    Args:
        folder: Where the entries are kept.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def get(self, key: Any) -> Any | None:
        """The value kept under `key`, or None.

        Args:
            key: What the value is made from.
        """
        return _read(self._path(key))

    def put(self, key: Any, value: Any) -> None:
        """Keep `value` under `key`.

        Args:
            key: What the value is made from.
            value: Anything that JSON holds, but None.
        """
        _write(self._path(key), value)

    def fetch(self, key: Any, make: Callable[[], Any]) -> Any:
        """The value kept under `key`, which comes from `make` if there is none.

        Args:
            key: What the value is made from.
            make: Makes the value.
        """
        value = _read(path := self._path(key))
        processes.wait()  # so that all have looked before any writes
        if value is None:
            _write(path, value := make())
        return value

    def table(self, key: Any, make: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """The table kept under `key`, which comes from `make` if there is none.

        Args:
            key: What the value is made from.
            make: Makes the table.
        """
        return pd.DataFrame(self.fetch(key, lambda: make().to_dict("list")))

    def _path(self, key: Any) -> Path | None:
        name = known_digest(key)
        return self.folder / name[:2] / f"{name}.json" if name else None


def _read(path: Path | None) -> Any | None:
    return FORMAT.load_manifest(path)["value"] if path and path.exists() else None


def _write(path: Path | None, value: Any) -> None:
    if path:
        FORMAT.save_manifest(path, {"value": value})
