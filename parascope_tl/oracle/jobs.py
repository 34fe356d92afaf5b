"""The folder of a training run, which resumes when it was stopped and is not repeated when it has finished."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import processes
from ..files.formats import Format
from ..files.hashing import digest
from ..files.outputs import Layout, output_folder, require_same_settings
from ..hooks.identity import ModelIdentity
from ..scope import Scope

ADAPTER_FILES = "adapter_model.safetensors", "adapter_config.json"
_CHECKPOINT = "checkpoint.safetensors"


def adapter_layout(kind: Format, *files: str) -> Layout:
    """A folder with an adapter and `files`, the last of which is written last and so marks it whole."""
    return Layout(kind, "job.json", (_CHECKPOINT, *ADAPTER_FILES, *files), work=(_CHECKPOINT, *files[-1:]))


@contextmanager
def training_job(
    folder: Path, layout: Layout, scope: Scope, settings: dict[str, Any], made_from: Any = None
) -> Iterator[Path | None]:
    """Hold a folder for one training run. One that has the work of any other run is refused.

    Args:
        folder: Where the result goes.
        layout: From `adapter_layout`.
        scope: The model that is trained on, with any hooks now on it.
        settings: What else decides the result, as JSON, so that a refusal can name what differs.
        made_from: Probes, encoders and the like that decide it too. Their content is hashed.

    Yields:
        Where the checkpoint goes, or None if the run has finished.
    """
    job = {"model": asdict(scope.identify(reread=True)), "made_from": digest(made_from)[:16]} | settings
    with output_folder(folder, layout, job, require_same=lambda stored: require_same_job(folder, stored, job)):
        yield None if (folder / layout.files[-1]).exists() else folder / _CHECKPOINT
        processes.wait()
        (folder / _CHECKPOINT).unlink(missing_ok=True)


def require_same_job(folder: Path, stored: dict[str, Any], job: dict[str, Any]) -> None:
    """Refuse to resume `stored` as `job`. In each, `model` holds the fields of a ModelIdentity."""
    stored, job = dict(stored), json.loads(json.dumps(job))
    before, model = stored.pop("model", None), ModelIdentity(**job.pop("model"))
    if isinstance(before, dict):
        trained_on = ModelIdentity(**before)
    else:  # version 1, which hashed no content, and gave a text that ends in the fingerprint or left it to the corpus
        fingerprint = before.strip(")")[-12:] if before else model.signs
        trained_on = ModelIdentity("a model", None, model.processing, str(fingerprint))
        stored.pop("probe_and_autoencoder", None)
        job.pop("made_from", None)
    trained_on.require_same_edits(model, f"The training run in {folder}")
    require_same_settings(folder, stored, job)
