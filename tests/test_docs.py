import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from parascope_tl.defaults import MODEL, SMALL_MODEL

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/notebooks/*.ipynb")), ids=lambda path: path.name)
def test_the_notebook_runs(path, tmp_path):
    notebook = NotebookClient(nbformat.read(path, as_version=4), timeout=600).execute(cwd=tmp_path)
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", ()) for kind in output.get("data", ())}
    assert {"text/html", "image/png"} <= shown


@pytest.mark.parametrize("page", ["README.md", "docs/hooks.md", "docs/paragraph-decoding.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))
    names = {}
    exec(code.replace(MODEL, SMALL_MODEL), names)
    assert len(names["acts"]) > 0
