"""`parascope-tl report`."""

from dataclasses import dataclass
from pathlib import Path

import tyro

from ..errors import ParascopeError
from ._base import Command

_OWN_HEADER = b"rows,score,method,"


@dataclass(frozen=True, kw_only=True)
class MakeReport(Command):
    """Make the results table and the report from scored decodings."""

    table: tyro.conf.Positional[Path]
    """The output of `decode`, after `score`."""
    out: Path
    """The folder for report.html, results.csv and the figures."""

    name = "report"

    def run(self) -> None:
        from ..files.outputs import exclusive
        from ..viz.report import Report
        from ._output import save_report
        from ._results import describe_results, read_scored

        scored, report = read_scored(self.table), Report("Decoding the next paragraph")
        if (scored.groupby(["document", "paragraph"]).method.nunique() != scored.method.nunique()).any():
            raise ParascopeError(f"The methods in {self.table} guess different paragraphs. Keep those that all share.")
        with exclusive(self.out):
            _require_only_a_report(self.out)
            save_report(self.out, report, describe_results(report, scored))


def _require_only_a_report(folder: Path) -> None:
    """An earlier report is replaced, and nothing else is."""
    results = folder / "results.csv"
    clashes = [path for path in (results, folder / "report.html") if path.exists()]
    if clashes and not (results.exists() and results.read_bytes().startswith(_OWN_HEADER)):
        raise ParascopeError(f"{clashes[0]} is not from an earlier report, and would be lost. Use another folder.")
