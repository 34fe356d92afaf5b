"""`parascope-tl report`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from ..errors import ParascopeError
from ._base import Command

if TYPE_CHECKING:
    from ..files.outputs import Layout
    from ._output import Outputs


@dataclass(frozen=True, kw_only=True)
class MakeReport(Command):
    """Make the results table and the report from scored decodings."""

    table: tyro.conf.Positional[Path]
    """The output of `decode`, after `score`."""
    out: Path
    """The folder for report.html, results.csv and the figures."""

    name = "report"

    def outputs(self) -> Outputs:
        return {self.out: _layout()}

    def run(self) -> None:
        from ..files.hashing import file_hash
        from ..files.outputs import exclusive
        from ..viz.report import Report
        from ._output import save_report
        from ._results import describe_results, read_scored

        scored, report = read_scored(self.table), Report("Decoding the next paragraph")
        if (scored.groupby(["document", "paragraph"]).method.nunique() != scored.method.nunique()).any():
            raise ParascopeError(f"The methods in {self.table} guess different paragraphs. Keep those that all share.")
        results, layout = describe_results(report, scored), _layout()
        with exclusive(self.out, layout):
            source = {"table": str(self.table), "sha256": file_hash(self.table)}
            layout.format.save_manifest(self.out / layout.manifest, source)
            save_report(self.out, report, results)


def _layout() -> Layout:
    from ..files.formats import Format
    from ..files.outputs import Layout
    from ._output import REPORT_FILES

    return Layout(Format("report", 1), "report.json", REPORT_FILES, recognise=_is_report_without_manifest)


def _is_report_without_manifest(folder: Path) -> bool:
    """As release 0.3 wrote one. An experiment's results can have the same header, but have a config.json too."""
    results = folder / "results.csv"
    is_alone = results.is_file() and not (folder / "config.json").exists()
    return is_alone and results.read_bytes().startswith(b"rows,score,method,")
