"""Finished work on disk, found again by what it was made from."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from .. import processes
from .formats import Format

FORMAT = Format("cache entry", 1)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


class Cache:
    """Keys and values are anything that JSON holds. Only a key's hash is written."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def get(self, key: Any) -> Any | None:
        path = self._path(key)
        return FORMAT.load_manifest(path)["value"] if path.exists() else None

    def put(self, key: Any, value: Any) -> None:
        FORMAT.save_manifest(self._path(key), {"value": value})

    def table(self, key: Any, make: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """The table kept under this key, which is made if there is none."""
        return pd.DataFrame(self.fetch(key, lambda: make().to_dict("list")))

    def fetch(self, key: Any, make: Callable[[], Any]) -> Any:
        value = self.get(key)
        processes.wait()  # so that all have looked before any writes
        if value is None:
            self.put(key, value := make())
        return value

    def _path(self, key: Any) -> Path:
        name = digest(key)
        return self.folder / name[:2] / f"{name}.json"
