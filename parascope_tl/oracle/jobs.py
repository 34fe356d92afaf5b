"""The folder of a training run, which resumes when it was stopped and is not repeated when it has finished."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import processes
from ..files.formats import Format
from ..files.outputs import Layout, output_folder

ADAPTER_FILES = "adapter_model.safetensors", "adapter_config.json"
_CHECKPOINT = "checkpoint.safetensors"


def adapter_layout(kind: Format, *files: str) -> Layout:
    """A folder with an adapter and `files`, the last of which is written last and so marks it whole."""
    return Layout(kind, "job.json", (_CHECKPOINT, *ADAPTER_FILES, *files), work=(_CHECKPOINT, *files[-1:]))


@contextmanager
def training_job(folder: Path, layout: Layout, job: dict[str, Any]) -> Iterator[Path | None]:
    """Yield where the checkpoint goes, or None if the run has finished."""
    with output_folder(folder, layout, job):
        yield None if (folder / layout.files[-1]).exists() else folder / _CHECKPOINT
        processes.wait()
        (folder / _CHECKPOINT).unlink(missing_ok=True)
