import json
import runpy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from filelock import FileLock

from parascope_tl.cli import main

ROOT = Path(__file__).parent.parent
OUTPUTS = {"config.json", "results.csv", "samples.jsonl", "report.html"}


@pytest.fixture
def flags(folder_of, embedder, tmp_path):
    return [
        "--quick",
        "--model",
        folder_of("llama"),
        "--embedder",
        embedder.name,
        "--out",
        str(tmp_path / "out"),
    ]


def test_the_scrub_script_takes_pairs_from_flags_and_a_file(flags, tmp_path, monkeypatch):
    (tmp_path / "pairs.csv").write_text("Topic A;Topic B;Paragraph A;Paragraph B\n=tea;jazz;Hot.;Cool.\n")
    extra = [
        "--pair",
        "sea",
        "trucks",
        "--pairs",
        str(tmp_path / "pairs.csv"),
        "--step",
        "1",
        "--samples",
        "12",
    ]
    monkeypatch.setattr(sys, "argv", ["layer_scrub.py", *flags, *extra])
    runpy.run_path(str(ROOT / "experiments/layer_scrub.py"), run_name="__main__")
    assert {path.name for path in (tmp_path / "out").iterdir()} >= OUTPUTS | {"scrub.png"}
    results = pd.read_csv(tmp_path / "out/results.csv")
    assert len(results) == 2 * 2 * 5 * 2  # pairs, directions, depths, references
    assert set(results.topic) == {"sea", "trucks", "'=tea", "jazz"}
    options = json.loads((tmp_path / "out/config.json").read_text())["options"]
    assert (options["samples"], options["max_tokens"]) == (
        12,
        16,
    )  # a flag beats --quick, even at its default


def test_the_demo(flags, tmp_path):
    main(["demo", *flags])
    assert {path.name for path in (tmp_path / "out").iterdir()} >= OUTPUTS | {"scrub.png", "cosine.png"}
    assert list(pd.read_csv(tmp_path / "out/results.csv").method) == [
        "continuation",
        "first token only",
        "blind",
    ]


def test_a_folder_with_other_results_or_a_live_run_is_refused(flags, tmp_path):
    with pytest.raises(SystemExit, match="Cannot load the model"):
        main(["layer-scrub", *flags, "--model", str(tmp_path / "absent")])
    main(["layer-scrub", *flags])
    before = (tmp_path / "out/results.csv").read_text()
    with pytest.raises(SystemExit, match="seed is 0 there and 1 here"):
        main(["layer-scrub", *flags, "--seed", "1"])
    with FileLock(tmp_path / "out/.lock"), pytest.raises(SystemExit, match="Another run"):
        main(["layer-scrub", *flags])
    main(["layer-scrub", *flags])
    assert (tmp_path / "out/results.csv").read_text() == before


def test_help_does_not_load_torch():
    code = "import sys, parascope_tl.cli as c\ntry: c.main(['demo', '--help'])\nfinally: print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--quick" in output
    assert output.strip().endswith("False")
