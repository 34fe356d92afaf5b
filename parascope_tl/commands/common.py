"""What the commands share: loading the model, and an experiment's output folder."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from .. import processes
from ..errors import ParascopeError
from ..files.atomic import write_bytes, write_json_lines, write_text
from ..files.cache import digest
from ..files.folders import exclusive, require_same_settings
from ..files.formats import Format
from ..files.tables import write_csv
from ..lens.boundaries import BoundaryRule
from ..lens.samples import Sampling
from ..lens.scope import Scope
from ..viz.report import Report
from ..viz.terminal import without_escapes
from .options import Experiment, Loading, OracleEval, Studying

FORMAT = Format("run", 1)
_OUTPUTS = ("results.csv", "samples.jsonl", "report.html")


def load_scope(options: Loading, model: str, boundary: str | BoundaryRule = "paragraph") -> Scope:
    chosen = {name: getattr(options, name) for name in ("device", "dtype", "device_map", "trust_remote_code")}
    return Scope.load(model, boundary=boundary, **chosen)


def sampling_of(options: Studying) -> dict[str, Any]:
    """The command's sampling settings, checked before any model is loaded."""
    names = ("samples", "max_tokens", "temperature", "seed")
    settings = {name: getattr(options, name) for name in names if hasattr(options, name)}
    Sampling.of(**settings)
    return settings


def print_table(table: pd.DataFrame) -> None:
    print(without_escapes(table.to_string(index=False, float_format="{:.3f}".format)))


def cache_beside(output: Path) -> Path:
    return output.parent / ".cache"


def require_json_lines(output: Path) -> None:
    if output.suffix.lower() != ".jsonl" or output.is_dir():
        raise ParascopeError(f"The output is JSON Lines, so name a file that ends in .jsonl, not {output}.")


def numbers(table: pd.DataFrame, columns: Sequence[str], source: Path) -> pd.DataFrame:
    """The table with these columns as numbers."""
    try:
        return table.assign(**{column: pd.to_numeric(table[column]) for column in columns})
    except (KeyError, ValueError, TypeError) as error:
        raise ParascopeError(
            f"{source} needs numbers in the columns {', '.join(columns)} ({error}). `decode` and `score` write them."
        ) from None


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

    def finish(self, scope: Scope | None, report: Report, results: pd.DataFrame, samples: pd.DataFrame) -> None:
        report.section("Settings", repr(scope) if scope else "")
        report.table(pd.DataFrame({"option": list(self.settings), "value": map(str, self.settings.values())}))
        model = asdict(scope.identity) if scope else None
        FORMAT.save_manifest(self.folder / "config.json", {"options": self.settings, "model": model})
        write_json_lines(self.folder / "samples.jsonl", records(samples))
        save_report(self.folder, report, results)


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows for JSON, which has no NaN."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


@contextmanager
def experiment(options: Experiment | OracleEval) -> Iterator[Run]:
    """Hold the output folder. One that has the results of other settings is refused."""
    settings = json.loads(json.dumps(asdict(options), default=str))
    del settings["out"]
    fixed = {name: value for name, value in settings.items() if name not in (*options.may_change, "device_map")}
    folder = options.out or Path("runs") / f"{options.module}-{digest(fixed)[:6]}"
    config = folder / "config.json"
    with exclusive(folder):
        held = {path.name for path in folder.iterdir()} - {".lock"}
        if config.name in held:
            stored = FORMAT.load_manifest(config)["options"]
            # A run that failed before it made anything leaves only its configuration, which protects nothing.
            if len(held) > 1:
                require_same_settings(folder, {name: stored.get(name) for name in fixed}, fixed)
        elif clashes := [name for name in held if name in _OUTPUTS or name.endswith(".png")]:
            raise ParascopeError(f"{folder} holds a {min(clashes)} that is not from a run. Use another folder.")
        processes.wait()
        FORMAT.save_manifest(config, {"options": settings})
        yield Run(folder, settings)
