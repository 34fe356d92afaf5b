import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

FOLDER = Path(__file__).parent.parent / "experiments/benchmarks"


@pytest.mark.parametrize(("script", "jobs"), [("everything", 18), ("scaling", 3), ("capture_while_writing", 1)])
def test_the_benchmark_runs(script, jobs, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [script, "--quick", "--out", str(tmp_path / "times.csv")])
    runpy.run_path(str(FOLDER / f"{script}.py"), run_name="__main__")
    assert list(pd.read_csv(tmp_path / "times.csv").groupby("job").size() > 1) == [True] * jobs
