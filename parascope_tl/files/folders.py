"""Output folders that one run at a time may write to."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import ParascopeError


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold the folder, and clear away what a killed run left half written."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ParascopeError(f"Another run is writing to {folder}. Wait for it, or use another folder.") from None
    try:
        for leftover in folder.glob(".*.partial"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def require_same_settings(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    changes = [
        f"{key} is {stored.get(key)!r:.120} there and {wanted.get(key)!r:.120} here"
        for key in {**stored, **wanted}
        if stored.get(key) != wanted.get(key)
    ]
    if changes:
        raise ParascopeError(
            f"{folder} holds a run with other settings: {'; '.join(changes)}. Use another folder, or delete it."
        )
