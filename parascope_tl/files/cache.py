"""Finished work on disk, found again by what it was made from."""

import hashlib
import json
from pathlib import Path
from typing import Any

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

    def _path(self, key: Any) -> Path:
        name = digest(key)
        return self.folder / name[:2] / f"{name}.json"
