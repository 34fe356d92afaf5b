"""What the commands share: loading the model, and an experiment's output folder."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ..files.atomic import atomic_path, write_json_lines, write_text
from ..files.folders import exclusive, require_same_settings
from ..files.formats import Format
from ..files.tables import write_csv
from ..lens.scope import Scope
from ..viz.report import Report
from .options import Experiment, UsesModel

FORMAT = Format("run", 1)


def load_scope(options: UsesModel) -> Scope:
    return Scope.load(
        options.model, device=options.device, dtype=options.dtype, trust_remote_code=options.trust_remote_code
    )


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]

    def finish(self, scope: Scope, report: Report, results: pd.DataFrame, samples: pd.DataFrame) -> None:
        report.section("Settings", repr(scope))
        report.table(pd.DataFrame({"option": list(self.settings), "value": map(str, self.settings.values())}))
        FORMAT.save_manifest(self.folder / "config.json", {"options": self.settings, "model": asdict(scope.identity)})
        write_csv(self.folder / "results.csv", results)
        write_json_lines(self.folder / "samples.jsonl", records(samples))
        for name, png in report.figures.items():
            with atomic_path(self.folder / f"{name}.png") as scratch:
                scratch.write_bytes(png)
        write_text(self.folder / "report.html", report.html())
        print(f"Report: {self.folder / 'report.html'}")


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows for JSON, which has no NaN."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


@contextmanager
def experiment(options: Experiment) -> Iterator[Run]:
    """Hold the output folder. One that has the results of other settings is refused."""
    settings = json.loads(json.dumps(asdict(options), default=str))
    del settings["out"]
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:6]
    folder = options.out or Path("runs") / f"{options.module}-{digest}"
    config = folder / "config.json"
    with exclusive(folder):
        stored = FORMAT.load_manifest(config)["options"] if config.exists() else settings
        # A run that failed before it made anything leaves only its configuration, which protects nothing.
        if {path.name for path in folder.iterdir()} - {config.name, ".lock"}:
            require_same_settings(folder, stored, settings)
        FORMAT.save_manifest(config, {"options": settings})
        yield Run(folder, settings)
