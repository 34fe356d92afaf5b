"""Writes that either finish or leave the old file as it was."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .hashing import file_hash
from .outputs import Inputs, check_file, scratch_beside

Records = Iterable[Mapping[str, Any]]


@contextmanager
def atomic_path(path: str | Path, is_ours: Callable[[Path], bool] = Path.is_file) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block ends without an error.

    Without `is_ours` any file is replaced, which is for the names that a held folder's Layout lists.
    """
    path = Path(path)
    check_file(path, is_ours)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_beside(path)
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


def write_json_lines(path: str | Path, records: Records) -> None:
    with atomic_path(path) as scratch:
        _dump_lines(scratch, records)


def check_table(path: str | Path, inputs: Inputs = (), recognise: Callable[[Path], bool] | None = None) -> None:
    """Refuse, before the work, a JSON Lines file that `save_table` would refuse after it. The arguments are its."""
    check_file(path, lambda old: _is_our_table(old, recognise), inputs)


def save_table(
    path: str | Path, records: Records, inputs: Inputs = (), recognise: Callable[[Path], bool] | None = None
) -> None:
    """Write JSON Lines to a path that the user chose. Such a file has no manifest, so a receipt is kept in `.cache`.

    An old file is replaced if it has a receipt and is unchanged since, or if the new one starts with all of it.

    Args:
        path: The file to write.
        records: Its rows.
        inputs: What the job reads.
        recognise: Whether an old file with no receipt is an output of this kind all the same.
    """
    check_file(path := Path(path), Path.is_file, inputs)
    with atomic_path(path) as scratch:
        _dump_lines(scratch, records)
        check_file(path, lambda old: _is_our_table(old, recognise) or _starts_with(scratch, old))
        receipt = _receipt(path, scratch)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def _dump_lines(path: Path, records: Records) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(json.dumps(record, default=str) + "\n" for record in records)


def _receipt(path: Path, content: Path) -> Path:
    return path.parent / ".cache" / "written" / hashlib.sha256(os.fsencode(path.name + file_hash(content))).hexdigest()


def _is_our_table(path: Path, recognise: Callable[[Path], bool] | None) -> bool:
    return bool(recognise and recognise(path)) or _receipt(path, path).exists()


def _starts_with(whole: Path, start: Path) -> bool:
    with whole.open("rb") as new, start.open("rb") as old:
        return all(new.read(len(line)) == line for line in old)
