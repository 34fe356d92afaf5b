"""Output folders that one run at a time may write to."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from .. import processes
from ..errors import ParascopeError


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold the folder, and clear away what a killed run left half written."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        processes.wait()
        is_taken = processes.rank() == 0 and not _take(folder, stack)
        if processes.total(torch.tensor(int(is_taken))):
            raise ParascopeError(f"Another run is writing to {folder}. Wait for it, or use another folder.")
        yield
        processes.wait()


def _take(folder: Path, stack: ExitStack) -> bool:
    try:
        stack.enter_context(FileLock(folder / ".lock", is_singleton=True).acquire(blocking=False))
    except Timeout:
        return False
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    return True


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
