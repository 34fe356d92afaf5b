"""An experiment's output folder, which never mixes the results of different settings or inputs."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from .. import processes
from ..errors import ParascopeError
from ..files.atomic import write_bytes, write_json_lines, write_text
from ..files.cache import digest
from ..files.formats import Format
from ..files.outputs import exclusive, require_same_settings
from ..files.tables import tables_in, write_csv
from ..scope import Scope
from ..viz.report import Report

FORMAT = Format("run", 1)
_OUTPUTS = ("results.csv", "samples.jsonl", "report.html")
_INPUT_OPTIONS = ("pairs", "prompts", "texts", "passages", "tasks", "instructions", "scores")


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows for JSON, which has no NaN."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def save_report(folder: Path, report: Report, results: pd.DataFrame) -> None:
    write_csv(folder / "results.csv", results)
    for name, png in report.figures.items():
        write_bytes(folder / f"{name}.png", png)
    write_text(folder / "report.html", report.html())
    print(f"Report: {folder / 'report.html'}")


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    inputs: dict[str, str]

    def finish(self, scope: Scope | None, report: Report, results: pd.DataFrame, samples: pd.DataFrame) -> None:
        report.section("Settings", repr(scope) if scope else "")
        report.table(pd.DataFrame({"option": list(self.settings), "value": map(str, self.settings.values())}))
        model = asdict(scope.identity) if scope else None
        FORMAT.save_manifest(
            self.folder / "config.json", {"options": self.settings, "inputs": self.inputs, "model": model}
        )
        write_json_lines(self.folder / "samples.jsonl", records(samples))
        save_report(self.folder, report, results)


@contextmanager
def run_folder(folder: Path, settings: dict[str, Any], fixed: dict[str, Any]) -> Iterator[Run]:
    """Hold the output folder. One that has the results of other settings is refused."""
    config, inputs = folder / "config.json", _hash_inputs(settings)
    with exclusive(folder):
        held = {path.name for path in folder.iterdir()} - {".lock"}
        stored = FORMAT.load_manifest(config) if config.name in held else {}
        # A run that failed before it made anything leaves only its configuration, which protects nothing.
        if has_work := bool(stored) and len(held) > 1:
            require_same_settings(folder, {name: stored["options"].get(name) for name in fixed}, fixed)
            for path in (path for path, old in stored.get("inputs", {}).items() if inputs.get(path) != old):
                raise ParascopeError(f"{path} has changed since the run in {folder}. Use another folder, or delete it.")
        elif clashes := [name for name in held if name in _OUTPUTS or name.endswith(".png")]:
            raise ParascopeError(f"{folder} holds a {min(clashes)} that is not from a run. Use another folder.")
        processes.wait()
        if not has_work:  # otherwise it describes the results that are there, until new ones replace them
            FORMAT.save_manifest(config, {"options": settings, "inputs": inputs})
        yield Run(folder, settings, inputs)


def _hash_inputs(settings: dict[str, Any]) -> dict[str, str]:
    """Of each file or folder of tables that the options name."""
    values = [settings.get(name) for name in _INPUT_OPTIONS]
    given = [own for value in values for own in (value if isinstance(value, list) else [value])]
    paths = [Path(own) for own in given if isinstance(own, str) and Path(own).exists()]
    return {str(path): digest(list(map(_hash, tables_in(path) if path.is_dir() else [path])))[:16] for path in paths}


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
