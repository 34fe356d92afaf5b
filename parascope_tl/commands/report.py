"""`parascope-tl report`."""

from pathlib import Path

from ..errors import ParascopeError
from ..files.folders import exclusive
from ..viz.report import Report
from .options import MakeReport
from .results_report import describe_results
from .run_folder import save_report
from .score_tables import read_scored

_OWN_HEADER = b"rows,score,method,"


def run(options: MakeReport) -> None:
    scored, report = read_scored(options.table), Report("Decoding the next paragraph")
    if (scored.groupby(["document", "paragraph"]).method.nunique() != scored.method.nunique()).any():
        raise ParascopeError(f"The methods in {options.table} guess different paragraphs. Keep those that all share.")
    with exclusive(options.out):
        _require_only_a_report(options.out)
        save_report(options.out, report, describe_results(report, scored))


def _require_only_a_report(folder: Path) -> None:
    """An earlier report is replaced, and nothing else is."""
    results = folder / "results.csv"
    clashes = [path for path in (results, folder / "report.html") if path.exists()]
    if clashes and not (results.exists() and results.read_bytes().startswith(_OWN_HEADER)):
        raise ParascopeError(f"{clashes[0]} is not from an earlier report, and would be lost. Use another folder.")
