import re
import shutil
from functools import partial

import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.legend import Legend

import parascope_tl as pt
from parascope_tl.commands.oracle_eval import describe_evaluation
from parascope_tl.oracle.evaluation import Evaluation
from parascope_tl.viz import plots
from parascope_tl.viz.report import Report
from parascope_tl.viz.views import BOUNDARY_MARK, bundle, sample_view, token_view

MARKUP = ["</script>", "<bos>", "<img src=x>", "<!--<script>", "&amp;", "<script>window.ran=1</script>"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def shown(browser):
    """The text that a page shows offline, once it is known to have fetched and run nothing."""

    def text_of(html, views):
        page, trouble = browser.new_context(offline=True).new_page(), []
        page.on("request", lambda request: request.url.startswith("data:") or trouble.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.set_content(html)
        if views:
            page.locator(".colored-tokens").nth(views - 1).wait_for(timeout=20_000)
        assert not trouble
        assert page.evaluate("window.ran") is None
        assert page.locator("img[src=x], bos").count() == 0
        return page.inner_text("body").replace("\xa0", " ")

    return text_of


def test_notebook_views_show_markup_as_text(shown, llama):
    document = llama.read(MARKUP[2], "\n\n".join(MARKUP))
    tokens = shown(token_view(MARKUP, range(len(MARKUP)))._repr_html_(), views=1)
    paragraphs = shown(document._repr_html_(), views=0)
    assert all(text in tokens and text in paragraphs for text in MARKUP)
    assert shown(document.show()._repr_html_(), views=1).count(BOUNDARY_MARK) == len(MARKUP)


def test_each_notebook_view_works_alone_and_carries_a_compressed_bundle(shown):
    outputs = [token_view([f"view{number}"])._repr_html_() for number in range(20)]
    assert max(map(len, outputs)) < 600_000
    assert shown("".join(outputs[1:]), views=19).split() == [f"view{number}" for number in range(1, 20)]


def test_a_report_shows_markup_as_text_and_holds_the_bundle_once(shown):
    hostile = " ".join(MARKUP)
    curve = pd.DataFrame({"x": [0, 1], "mean": 0.5, "low": 0.4, "high": 0.6, "line": r"$\bad$", "panel": hostile})
    report = Report(hostile)
    report.section(hostile, hostile)
    report.table(pd.DataFrame({hostile: [hostile]}))
    report.figure("curve", plots.curves(curve, "x", "line", "panel", "x", "y"), hostile)
    report.view(token_view(MARKUP))
    report.view(sample_view([[[(hostile, 0.5), ("", -0.5)]]], ("Outer", [hostile]), ("Inner", ["0"])))
    assert len(report.html()) < 1.5 * len(bundle())
    text = shown(report.html(), views=3)
    assert [text.count(markup) >= 9 for markup in MARKUP] == [True] * len(MARKUP)


def test_an_evaluation_shows_markup_as_text(shown):
    answers = [{"task": text, "entry": n, "is_yes": bool(n), "p_yes": 0.4} for text in MARKUP for n in (0, 1)]
    scored = {"format": "yes/no", "is_right": True, "chance": 0.5}
    evaluation = Evaluation(pd.DataFrame(answers).assign(group="held out", method="oracle", paraphrase=0, **scored))
    report = Report("Oracle")
    describe_evaluation(report, evaluation)
    for page in (evaluation._repr_html_(), report.html()):
        text = shown(page, views=0)
        assert all(markup in text for markup in MARKUP)


def test_scores_must_match_the_tokens():
    with pytest.raises(pt.ParascopeError, match="2 tokens and 1 scores"):
        token_view(["a", "b"], [1.0])


def test_a_score_has_one_colour_in_every_view(browser):
    report = Report("Colours")
    report.view(token_view(["weak", "fair"], [-0.03, 0.4], limit=1))
    report.view(token_view(["weak"], [-0.03], limit=1, label="cosine"))
    report.view(sample_view([[[("weak", -0.03)]]], ("Outer", ["0"]), ("Inner", ["0"])))
    page = browser.new_context(offline=True).new_page()
    page.set_content(report.html())
    page.get_by_text("weak", exact=True).nth(2).wait_for(timeout=20_000)
    colours = page.get_by_text("weak", exact=True).evaluate_all("all => all.map(one => one.style.backgroundColor)")
    assert len(set(colours)) == 1
    assert min(map(int, re.findall(r"\d+", colours[0]))) > 240
    assert "cosine: -1 1" in " ".join(page.inner_text("body").split())


MEANS = pd.DataFrame(
    {
        "x": x,
        "mean": n / 9,
        "low": 0.0,
        "high": 1.0,
        "line": f"a rather long name $\\bad{n + 9 * panel}$",
        "panel": panel,
    }
    for panel in range(2)
    for n in range(9)
    for x in range(3)
)


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("draw", [partial(plots.curves, y_label="y"), plots.dots])
def test_legends_name_every_series_and_cover_nothing(draw, is_given):
    ax = Figure(figsize=(9, 6), layout="constrained").subplots(1, 2) if is_given else None
    figure = draw(MEANS, "x", "line", "panel", "x", ax=ax)
    figure.draw_without_rendering()
    assert not is_given or figure is ax[0].figure
    legends = figure.findobj(Legend)
    assert {text.get_text() for legend in legends for text in legend.texts} == set(MEANS.line)
    others = [*figure.axes, *(axes.xaxis.label for axes in figure.axes)]
    for number, legend in enumerate(legends):
        box = legend.get_window_extent()
        assert not any(box.overlaps(other.get_window_extent()) for other in others + legends[:number])


def test_axes_must_match_the_panels():
    with pytest.raises(pt.ParascopeError, match="2 panels, and `ax` has 1"):
        plots.dots(MEANS, "x", "line", "panel", "x", ax=Figure().subplots())
