"""The explorer in Chromium: live in one JupyterLab on the loopback interface, and saved with the network off."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
import test_views
from explored import FAULTY_TOKEN, HOSTILE, PROMPT, REPLY, Scripted

import parascope_tl as pt

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)
browser = test_views.browser

SETUP = """
import parascope_tl as pt
from explored import *
scope = pt.Scope.load({folder!r}, device="cpu", dtype="float32")
scripted, hooks_at_first = Scripted(scope, pt.ParascopeError), hook_count(scope)
"""
CELL = "explorer = pt.explore(scope, doc, decoders=[scripted], decoding={'max_tokens': 4}, max_tokens=12)\nexplorer"
EXECUTE = """async code => {
    const context = jupyterapp.shell.currentWidget.sessionContext;
    await context.ready;
    return (await context.session.kernel.requestExecute({code}).done).content;
}"""


class Driver:
    """An explorer in a browser page that may reach nothing but `origin`."""

    def __init__(self, browser, origin, **options):
        self.page, self.trouble = browser.new_context(**options).new_page(), []
        self.page.route(
            lambda url: not url.startswith((origin, "blob:", "data:")),
            lambda route: (self.trouble.append(route.request.url), route.abort()),
        )
        self.page.on("pageerror", lambda error: self.trouble.append(error.stack))
        self.root = self.page.locator(".pt-explorer")
        self.status, self.text = self.root.locator(".pt-status"), self.root.locator(".pt-text").first

    def token(self, index, document=0):
        return self.root.locator(".pt-text").nth(document).locator(f"[data-index='{index}']")

    def card(self, name):
        return self.root.locator(f"[data-card='{name}']")

    def body(self, name):
        return self.card(name).locator(".pt-body")

    def value(self, name):
        expect(self.body(name)).to_have_attribute("data-phase", "value")
        return self.body(name).text_content()

    def press(self, name):
        self.root.get_by_role("button", name=name, exact=True).click()

    def click(self, index):
        self.token(index).click()
        expect(self.root.locator(".pt-selection b")).to_have_text(f"Token {index}")

    def drag(self, first, last):
        self.token(first).drag_to(self.token(last))
        expect(self.root.locator(".pt-selection b")).to_have_text(f"Tokens {first}–{last}")

    def ask(self, question, candidates="", button="Ask"):
        self.root.get_by_label("Question").fill(question)
        self.root.get_by_label("Candidate answers").fill(candidates)
        self.press(button)

    def odds(self):
        self.value("Answer")
        bars = self.card("Answer").locator(".pt-bar")
        return bars.evaluate_all("bars => bars.map(bar => Number(bar.style.getPropertyValue('--pt-value')))")

    def require_only_text(self):
        assert self.page.evaluate("window.ran") is None
        assert self.root.locator("img, script, mjx-container").count() == 0
        assert not self.trouble

    def require_fit(self):
        outside = """root => [...root.querySelectorAll('*')].filter(
            node => node.getBoundingClientRect().right > Math.min(innerWidth, root.getBoundingClientRect().right) + 1
        ).map(node => node.className)"""
        assert self.root.evaluate(outside) == []

    def lightness(self):
        """Of the text of a reading, of a question and of a button, from 0 to 1."""
        nodes = self.root.locator(".pt-truth .pt-body, .pt-ask input, .pt-ask button")
        colours = nodes.evaluate_all("nodes => nodes.map(node => getComputedStyle(node).color)")
        return [sum(map(int, re.findall(r"\d+", colour)[:3])) / 765 for colour in colours]


class Lab(Driver):
    def python(self, code):
        reply = self.page.evaluate(EXECUTE, code)
        assert reply["status"] == "ok", reply

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => void await jupyterapp.commands.execute(name, args)", [name, arguments]
        )

    def explore(self, reply=REPLY):
        self.python(f"doc, scripted.is_endless = scope.read(PROMPT, {reply!r}), False")
        self.command("notebook:clear-all-cell-outputs")
        expect(self.root).to_have_count(0)
        self.command("notebook:run-all-cells")
        expect(self.status).to_have_text("Ready")


@pytest.fixture(scope="module")
def model_folder(folder_of):
    return folder_of("llama", context=4200)


@pytest.fixture(scope="module")
def model(model_folder):
    return pt.Scope.load(model_folder, device="cpu", dtype="float32")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The address and token of a JupyterLab that has no settings of the user's and asks the internet for nothing."""
    folder, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "explore.ipynb")
    notifications = folder / "lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    notifications.parent.mkdir(parents=True)
    notifications.write_text(json.dumps({"fetchNews": "false", "checkForUpdates": False}))
    homes = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    paths = os.pathsep.join([str(Path(__file__).parent), str(Path(pt.__file__).parent.parent)])
    environment = os.environ | dict.fromkeys(homes, str(folder)) | {"JUPYTER_TOKEN": token, "PYTHONPATH": paths}
    flags = "--no-browser --allow-root --ip=127.0.0.1 --expose-app-in-browser --LabApp.extension_manager=readonly"
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags.split()], cwd=folder, env=environment) as process:
        try:
            while not list(folder.glob("jpserver-*-open.html")):
                assert process.poll() is None
                time.sleep(0.1)
            yield json.loads(next(folder.glob("jpserver-*.json")).read_text())["url"], token
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def session(browser, server, model_folder):
    lab = Lab(browser, server[0], viewport={"width": 1400, "height": 1300})
    lab.page.goto("{}doc/tree/explore.ipynb?token={}".format(*server))
    lab.page.locator(".jp-Notebook .jp-Cell").wait_for(timeout=120_000)
    lab.python(SETUP.format(folder=str(model_folder)))
    yield lab
    lab.page.context.close()


@pytest.fixture
def lab(session):
    session.explore()
    yield session
    session.require_only_text()


@pytest.fixture
def reopen(browser):
    def opened(path, **options):
        drivers.append(Driver(browser, path.as_uri(), offline=True, **options))
        drivers[-1].page.goto(path.as_uri())
        return drivers[-1]

    drivers = []
    yield opened
    for driver in drivers:
        driver.require_only_text()
        driver.page.context.close()


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    document, questions = model.read(PROMPT, f"{REPLY} {HOSTILE}"), {HOSTILE: ["<img src=x>", "sea"], "Why?": []}
    options = {"decoders": [Scripted(model, pt.ParascopeError)], "decoding": {"max_tokens": 4}}
    explorer = pt.explore(model, document, questions=questions, **options)
    return explorer.save(tmp_path_factory.mktemp("saved")), explorer


def decoded(model, document, position, decoder=pt.Continuation, **options):
    acts = model.capture(document, at=position)
    return decoder(model, **options).decode(acts, max_tokens=4, temperature=0)[0][0] or "It wrote nothing."


def probabilities(model, document, positions, question, candidates):
    acts = model.capture(document, at=[list(positions)])
    odds = pt.Oracle.untrained(model).probabilities(acts, question, candidates)
    return pytest.approx(list(odds.iloc[0]), abs=2e-3)


def test_a_click_shows_each_decoder_the_controls_and_the_truth(lab, model):
    document = model.read(PROMPT, REPLY)
    expect(lab.root.locator(".pt-empty")).to_be_visible()
    assert lab.text.locator(".pt-boundary").count() == 2
    lab.click(boundary := document.paragraphs[1].boundary)
    for decoder in (pt.GuidedContinuation, pt.LogitsOnly, pt.Continuation, pt.FirstTokenOnly):
        assert lab.value(decoder.name) == decoded(model, document, boundary, decoder)
    (keywords,) = pt.GuidedContinuation(model).keywords(model.capture(document, at=boundary))
    assert lab.card("Keywords").locator(".pt-chip").all_text_contents() == keywords
    assert lab.root.locator(".pt-truth .pt-body").text_content() == "The moon pulls the sea."

    lab.root.get_by_label("Last layer").fill("0")
    lab.page.keyboard.press("Enter")
    expect(lab.card("continuation")).to_contain_text("layers 0–0")
    assert lab.value("continuation") == decoded(model, document, boundary, layers=0)
    lab.card("continuation").get_by_role("button", name="Python").click()
    expect(lab.root.locator("pre")).to_contain_text("layers=range(0, 1)")
    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    lab.press("Copy")
    expect(lab.root.get_by_role("button", name="Copied")).to_be_visible()
    printed = []
    exec(lab.page.evaluate("navigator.clipboard.readText()"), {"scope": model, "print": printed.append})
    assert printed == [lab.value("continuation")]


def test_a_question_is_answered_for_a_dragged_span_and_for_every_token(lab, model):
    document, asked = model.read(PROMPT, REPLY), ("What is it about?", ["the sea", "trucks"])
    lab.drag(20, 23)
    lab.value("Keywords")
    assert lab.card("Keywords").locator(".pt-label").count() == 4
    lab.ask(asked[0], "the sea, trucks")
    assert lab.odds() == probabilities(model, document, range(20, 24), *asked)
    lab.press("Ask every token")
    expect(lab.text.locator(".pt-scored")).to_have_count(len(document.tokens))
    lab.press("trucks")
    expect(lab.root.locator(".pt-legend")).to_contain_text("Probability of trucks")
    shade = float(lab.token(9).evaluate("token => token.style.getPropertyValue('--pt-value')"))
    assert [1 - shade, shade] == probabilities(model, document, [9], *asked)


def test_work_shows_and_can_be_cancelled_and_resumed(lab):
    lab.python("scripted.is_endless = True")
    lab.click(9)
    expect(lab.body(Scripted.name)).to_have_attribute("data-phase", "partial")
    expect(lab.status).to_contain_text(f"Reading: {Scripted.name}")
    lab.python("assert scripted.is_endless")  # the kernel is free meanwhile
    lab.press("Cancel")
    expect(lab.status).to_have_text("Cancelled")
    expect(lab.body(Scripted.name)).to_contain_text("Cancelled.")
    lab.python("assert hook_count(scope) == hooks_at_first\nscripted.is_endless = False")
    lab.press("Resume")
    assert lab.value(Scripted.name).endswith("at 9.")


def test_markup_in_tokens_readings_questions_and_errors_stays_text(session):
    session.explore(HOSTILE)
    session.click(FAULTY_TOKEN)
    expect(session.body(Scripted.name)).to_have_text(f"No good: {HOSTILE}")
    session.python("assert hook_count(scope) == hooks_at_first")
    session.click(int(session.text.locator(".pt-boundary").get_attribute("data-index")))
    session.ask(HOSTILE, "<img src=x>, </script>", "Ask every token")
    assert session.value("Answer").startswith("<img src=x>")
    for part in (session.text, session.body(Scripted.name), session.card("Answer")):
        expect(part).to_contain_text(HOSTILE)
    expect(session.status).to_have_text("Ready")
    session.require_only_text()


def test_the_keyboard_reaches_everything_and_jupyterlab_takes_none_of_it(lab, model):
    boundary, keyboard = model.read(PROMPT, REPLY).paragraphs[1].boundary, lab.page.keyboard
    lab.python("scripted.is_endless = True")
    lab.text.focus()
    for key in ("ArrowDown", "ArrowDown", "ArrowLeft", "Shift+ArrowRight", "a", "d", "d"):
        keyboard.press(key)
    expect(lab.root.locator(".pt-selection b")).to_have_text(f"Tokens {boundary - 1}–{boundary}")
    expect(lab.body(Scripted.name)).to_have_attribute("data-phase", "partial")
    keyboard.press("Escape")
    expect(lab.status).to_have_text("Cancelled")
    lab.python("scripted.is_endless = False")
    for _ in range(12):
        if lab.root.get_by_label("Question").evaluate("input => input !== document.activeElement"):
            keyboard.press("Tab")
    keyboard.type("Who writes?\n")
    assert lab.value("Answer")
    assert lab.page.locator(".jp-Cell").count() == 1


def test_a_patch_an_edit_and_a_question_outlast_saving(lab, model, reopen, tmp_path):
    lab.root.get_by_text("Edit the prompt").click()
    lab.root.get_by_label("Prompt", exact=True).fill(" ")
    lab.press("Run again")
    expect(lab.root.get_by_role("alert")).not_to_be_empty()
    lab.root.get_by_label("Prompt", exact=True).fill("Trucks")
    lab.press("Run again")
    document, second = (model.write(prompt, max_tokens=12)[0] for prompt in ("Trucks", "The\nmoon"))
    expect(lab.text.get_by_role("option")).to_have_count(len(document.tokens))
    lab.python(f"assert explorer.document.tokens == {document.tokens}")

    lab.root.get_by_text("Patch from a second document").click()
    lab.root.get_by_label("Second prompt").fill("")
    lab.page.keyboard.type("The\nmoon")
    lab.page.keyboard.press("Shift+Enter")
    lab.token(22, document=1).click()
    lab.click(25)
    source = model.capture(second, at=22)
    patches = [pt.Patch(site, at=-1, value=source[site]) for site in source.sites]
    options = {"max_tokens": 4, "temperature": 0, "stop": "paragraph"}
    texts = [model.generate([document.tokens[:26]], hooks=hooks, **options)[0].text for hooks in ([], patches)]
    assert [lab.value("Unpatched"), lab.value("Patched")] == texts and len(set(texts)) == 2
    lab.ask("Who writes?")
    answer = lab.value("Answer")

    lab.python(f"explorer.save({str(tmp_path)!r})")
    page = reopen(tmp_path / "report.html")
    assert page.text.text_content() == lab.text.text_content()
    page.press("Who writes?")
    assert page.value("Answer") == answer
    page.click(3)
    expect(page.body("Answer")).to_have_text("Not read before this page was saved.")
    page.root.get_by_text("Patch from a second document").click()
    page.press("22 → 25")
    assert [page.value("Unpatched"), page.value("Patched")] == texts


def test_a_reloaded_page_has_the_readings_of_the_kernel(lab):
    lab.click(9)
    lab.ask("Who writes?")
    answer = lab.value("Answer")
    expect(lab.status).to_have_text("Ready")
    lab.command("docmanager:save")
    lab.page.reload()
    lab.press("Who writes?")
    assert lab.value("Answer") == answer


def test_it_follows_the_theme_and_fits_700_pixels_in_jupyterlab(lab):
    lab.click(9)
    assert max(lab.lightness()) < 0.2
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    lab.page.set_viewport_size({"width": 700, "height": 1300})
    expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
    assert min(lab.lightness()) > 0.8
    lab.require_fit()
    lab.page.set_viewport_size({"width": 1400, "height": 1300})


def test_4000_tokens_work_live_and_saved(session, model, reopen, tmp_path):
    reply = "\n\n".join(["The moon pulls the sea. " * 20] * 29)
    document = model.read(PROMPT, reply)
    assert len(document.tokens) >= 4000
    session.explore(reply)
    session.click(3999)
    assert session.value("continuation") == decoded(model, document, 3999)
    session.ask("What is it about?", "the sea, trucks", "Ask every token")
    expect(session.text.locator(".pt-scored").nth(20)).to_be_attached()
    session.click(3990)
    assert session.value(Scripted.name).endswith("at 3990.")
    session.press("Cancel")
    expect(session.status).to_have_text("Cancelled")
    expect(session.root.locator(".pt-legend")).to_contain_text(f"of {len(document.tokens)} tokens read")

    explorer = pt.explore(model, document, decoding={"max_tokens": 1})
    page = reopen(explorer.save(tmp_path))
    page.click(3999)
    table = explorer.table().set_index(["first", "reader"])
    assert page.value("guided") == (table.reading[3999, "guided"] or "It wrote nothing.")


def test_a_saved_page_answers_clicks_drags_and_keys_offline(saved, model, reopen):
    page, document = reopen(saved[0]), saved[1].document
    expect(page.status).to_contain_text("Saved page")
    expect(page.root.get_by_label("Question")).to_be_hidden()
    expect(page.text.locator(".pt-scored")).to_have_count(len(document.tokens))
    odds = []
    for position in (20, 21):
        page.click(position)
        assert page.value("guided") == decoded(model, document, position, pt.GuidedContinuation)
        odds.append(page.odds())
        assert odds[-1] == probabilities(model, document, [position], HOSTILE, ["<img src=x>", "sea"])
    page.drag(20, 21)
    assert page.odds() == pytest.approx([sum(pair) / 2 for pair in zip(*odds, strict=True)])
    for part in (page.text, page.body(Scripted.name), page.card("Answer")):
        expect(part).to_contain_text(HOSTILE)
    for key in ("Home", *["ArrowRight"] * FAULTY_TOKEN):
        page.page.keyboard.press(key)
    expect(page.body(Scripted.name)).to_have_text(f"No good: {HOSTILE}")
    page.press("Why?")
    expect(page.card("Answer")).to_contain_text("A free answer")
    assert page.value("Answer")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_saved_page_follows_the_theme_and_fits_700_pixels(saved, reopen, theme):
    page = reopen(saved[0], color_scheme=theme, viewport={"width": 700, "height": 900})
    assert page.value("guided")
    assert {round(lightness) for lightness in page.lightness()} == {theme == "dark"}
    page.require_fit()
