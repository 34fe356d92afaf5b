"""The folder of a training run, which resumes when it was stopped and is not repeated when it has finished."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import processes
from ..errors import ParascopeError
from ..files.folders import exclusive, require_same_settings
from ..files.formats import Format


@contextmanager
def training_job(folder: Path, kind: Format, job: dict[str, Any], last_file: str) -> Iterator[Path | None]:
    """Yield where the checkpoint goes, or None if `last_file` shows that the run has finished."""
    job, checkpoint = json.loads(json.dumps(job)), folder / "checkpoint.safetensors"
    with exclusive(folder):
        if (folder / "job.json").exists():
            stored = kind.load_manifest(folder / "job.json")
            if checkpoint.exists() or (folder / last_file).exists():  # a run that kept nothing holds no claim
                require_same_settings(folder, stored, job)
        elif (folder / "adapter_config.json").exists():
            raise ParascopeError(f"{folder} already holds an adapter. Use another folder.")
        kind.save_manifest(folder / "job.json", job)
        yield None if (folder / last_file).exists() else checkpoint
        processes.wait()
        checkpoint.unlink(missing_ok=True)
