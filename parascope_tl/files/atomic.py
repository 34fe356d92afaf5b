"""Writes that either finish or leave the old file as it was."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import ParascopeError


def require_not_folder(path: Path) -> None:
    if path.is_dir():
        raise ParascopeError(f"{path} is a folder. Name a file to write.")


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block ends without an error."""
    path = Path(path)
    require_not_folder(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: str | Path, content: bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: str | Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: str | Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n")


def write_json_lines(path: str | Path, records: Iterable[Mapping[str, Any]]) -> None:
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        file.writelines(json.dumps(record, default=str) + "\n" for record in records)
