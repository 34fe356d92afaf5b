"""Who owns an output path. Our own work is resumed or replaced; an input, a model and anyone else's file never are."""

import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from filelock import FileLock, Timeout

from .. import processes
from ..errors import ParascopeError

Manifest = dict[str, Any]
Inputs = Iterable[str | Path | None]
"""What a job reads. Entries that are not paths on this machine, such as hub names, are skipped."""

_LOCK = ".lock"
_SCRATCH = re.compile(r"\..+\.[0-9a-f]{32}\.partial")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


class ManifestFormat(Protocol):
    @property
    def name(self) -> str: ...
    def wrote(self, path: Path) -> bool: ...
    def header(self, manifest: Manifest) -> dict[str, str]: ...
    def load_manifest(self, path: Path) -> Manifest: ...
    def save_manifest(self, path: Path, manifest: Manifest) -> None: ...


@dataclass(frozen=True)
class Layout:
    """One kind of output folder. It may share the folder with files of other names.

    Args:
        format: A file of this format among `manifest` and `files` shows that the folder is of this kind.
        manifest: The name of the file that says what job the folder is for.
        files: Names or glob patterns of all else that the job may replace or delete.
        work: Patterns of what is worth resuming, by default `files`. Without any, another job may take the folder.
        recognise: Whether a folder with no file of `format` is of this kind all the same.
    """

    format: ManifestFormat
    manifest: str
    files: tuple[str, ...]
    work: tuple[str, ...] | None = None
    recognise: Callable[[Path], bool] = lambda folder: False


def scratch_beside(path: Path) -> Path:
    """A name to write under until the file is whole. Only such names are cleared away as leftovers."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")


def check_file(path: str | Path, is_ours: Callable[[Path], bool], inputs: Inputs = ()) -> None:
    """Refuse a file that may not be written.

    Args:
        path: The file to write.
        is_ours: Whether an existing file is an earlier output of this kind, such as a Format's `wrote`.
        inputs: What the job reads.
    """
    path = Path(path)
    if path.is_dir():
        raise ParascopeError(f"{path} is a folder. Name a file to write.")
    _refuse_inputs([path], inputs)
    _refuse_models(path.parent, path)
    if path.exists() and not is_ours(path):
        raise ParascopeError(
            f"{path} exists and is not an earlier output of this kind, so it would be lost. "
            "Use another name, or delete it."
        )


def check_folder(folder: str | Path, layout: Layout | None = None, inputs: Inputs = ()) -> None:
    """Refuse a folder that may not be written to. Nothing is changed.

    Args:
        folder: The folder to write to, which need not exist.
        layout: What will be written there, or None if that is only subfolders and files that are checked in turn.
        inputs: What the job reads.
    """
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise ParascopeError(f"{folder} is a file. Name a folder to write to.")
    held = _matches(folder, (layout.manifest, *layout.files)) if layout else []
    _refuse_inputs([folder, *held], inputs)
    _refuse_models(folder, folder)
    if layout and held and not _is_of_kind(folder, layout):
        raise _foreign(held[0], layout)


@contextmanager
def exclusive(folder: str | Path, layout: Layout | None = None, inputs: Inputs = ()) -> Iterator[None]:
    """Check the folder as `check_folder` does, keep other runs out of it, and clear away half-written files."""
    folder = Path(folder)
    check_folder(folder, layout, inputs)
    folder.mkdir(parents=True, exist_ok=True)
    check_file(folder / _LOCK, lambda lock: lock.stat().st_size == 0)  # locking empties it
    with ExitStack() as stack:
        processes.wait()
        is_taken = processes.rank() == 0 and not _take(folder, stack)
        if processes.total(torch.tensor(int(is_taken))):
            raise ParascopeError(f"Another run is writing to {folder}. Wait for it, or use another folder.")
        yield
        processes.wait()


@contextmanager
def output_folder(
    folder: str | Path,
    layout: Layout,
    manifest: Manifest,
    *,
    require_same: Callable[[Manifest], None] | None = None,
    inputs: Inputs = (),
) -> Iterator[Manifest | None]:
    """Hold a folder for one job, which either resumes its own work there or starts afresh.

    Args:
        folder: The folder to write to.
        layout: What the job writes there.
        manifest: What the job is. It is saved if the job starts afresh.
        require_same: Gets the stored manifest, and raises if it is another job's. By default it must equal `manifest`.
        inputs: What the job reads.

    Yields:
        The stored manifest if there is work to resume, and otherwise None.
    """
    folder = Path(folder)
    path, manifest = folder / layout.manifest, json.loads(json.dumps(manifest, default=str))
    with exclusive(folder, layout, inputs):
        patterns = layout.files if layout.work is None else layout.work
        work = [found for found in _matches(folder, patterns) if found.name not in (layout.manifest, _LOCK)]
        stored = layout.format.load_manifest(path) if work and path.exists() else None
        if stored is not None and require_same:
            require_same(stored)
        elif stored is not None:
            require_same_settings(folder, stored, manifest)
        elif saved := set(work) & set(_matches(folder, layout.files)):
            raise _foreign(min(saved), layout)  # of this kind, but nothing says what job made it
        processes.wait()  # so that all have looked before any writes
        if stored is None:
            layout.format.save_manifest(path, manifest)
        processes.wait()
        yield stored


def require_same_settings(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse to resume a job in `folder` whose `stored` settings are not those `wanted`, and name the differences."""
    changes = [
        f"{key} is {stored.get(key)!r:.120} there and {wanted.get(key)!r:.120} here"
        for key in {**stored, **wanted}
        if stored.get(key) != wanted.get(key)
    ]
    if changes:
        raise ParascopeError(
            f"{folder} holds a run with other settings: {'; '.join(changes)}. Use another folder, or delete it."
        )


def _matches(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _is_of_kind(folder: Path, layout: Layout) -> bool:
    if (folder / layout.manifest).exists():
        return layout.format.wrote(folder / layout.manifest)
    return any(layout.format.wrote(folder / name) for name in layout.files) or layout.recognise(folder)


def _foreign(path: Path, layout: Layout) -> ParascopeError:
    return ParascopeError(
        f"{path.parent} holds a {path.name} that is not from an earlier {layout.format.name} job, and would be "
        "lost. Use another folder."
    )


def _refuse_inputs(outputs: Iterable[Path], inputs: Inputs) -> None:
    read = [Path(given) for given in inputs if given and Path(given).exists()]
    for path in outputs:
        if path.exists() and any(map(path.samefile, read)):
            raise ParascopeError(f"{path} is also an input, which must stay as it is. Write somewhere else.")


def _refuse_models(folder: Path, output: Path) -> None:
    """Even a new file can change a model: transformers applies any adapter that it finds beside the weights."""
    for place in (folder := folder.resolve(), *folder.parents):
        if (place / "config.json").is_file() and _matches(place, _WEIGHTS):
            raise ParascopeError(f"Writing {output} would change the model's folder {place}. Write somewhere else.")


def _take(folder: Path, stack: ExitStack) -> bool:
    try:
        stack.enter_context(FileLock(folder / _LOCK, is_singleton=True).acquire(blocking=False))
    except Timeout:
        return False
    for path in folder.glob(".*.partial"):
        if _SCRATCH.fullmatch(path.name):
            path.unlink()
    return True
