import inspect
import os
import re
import shlex
from pathlib import Path

import api_page
import nbformat
import pytest
import tyro
from nbclient import NotebookClient

from parascope_tl.commands import find_commands
from parascope_tl.defaults import MODEL, SMALL_MODEL

COMMANDS = find_commands()
ROOT = Path(__file__).parent.parent
MANUAL = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
PAGES = [name for name, text in MANUAL.items() if "```python" in text]


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/notebooks/*.ipynb")), ids=lambda path: path.name)
def test_the_notebook_runs(path, tmp_path):
    source = path.read_text(encoding="utf-8").replace(MODEL, SMALL_MODEL).replace("SAMPLES = 4", "SAMPLES = 1")
    notebook = NotebookClient(nbformat.reads(source, as_version=4), timeout=600).execute(cwd=tmp_path)
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", ()) for kind in output.get("data", ())}
    assert {"text/html", "image/png"} <= shown


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL[page], re.DOTALL))
    names = {}
    exec(code.replace(MODEL, SMALL_MODEL), names)
    assert len(names["acts"]) > 0


def test_every_command_in_the_manual_parses_and_every_command_is_in_it():
    text, scripts = (
        "\n".join(MANUAL.values()).replace("\\\n", " "),
        {name.replace("-", "_"): name for name in COMMANDS},
    )
    text = re.sub(r"python experiments/(\w+)\.py", lambda match: f"parascope-tl {scripts[match[1]]}", text)
    blocks = "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    lines = re.findall(rf"parascope-tl ({'|'.join(sorted(COMMANDS, key=len, reverse=True))})\b(.*)", blocks)
    for name, flags in lines:
        assert isinstance(tyro.cli(COMMANDS[name], args=shlex.split(flags, comments=True)), COMMANDS[name])
    assert len(lines) > 20
    assert [name for name in COMMANDS if f"`{name}`" not in MANUAL["docs/commands.md"]] == []


def test_every_link_in_the_manual_leads_somewhere():
    for name, text in MANUAL.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (ROOT / name).parent / target if target else ROOT / name
            assert path.exists(), (name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings], (name, anchor)


def test_the_api_page_is_made_from_the_docstrings():
    path = ROOT / "docs" / "api.md"
    if os.environ.get("REWRITE_DOCS"):
        path.write_text(api_page.page(), encoding="utf-8")
    assert path.read_text(encoding="utf-8") == api_page.page()


def test_the_api_names_every_argument_and_hides_no_option():
    public = {name: value for _, name, value in api_page.exports()}
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    public |= {f"{name}.{member}": target for name, cls in classes.items() for member, target in api_page.members(cls)}
    del public["SamplingOptions"]
    assert [name for name, value in public.items() if not value.__doc__ or value.__doc__.startswith(f"{name}(")] == []
    assert {name: missing for name, value in public.items() if (missing := api_page.undocumented(value))} == {}
    keywords = {
        name: [p for p in api_page.parameters(value) or () if p.kind is p.VAR_KEYWORD] for name, value in public.items()
    }
    assert [name for name, found in keywords.items() if found] == []
