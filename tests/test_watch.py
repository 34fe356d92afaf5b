import shutil

import pytest
from reference import assert_close

import parascope_tl as pt
from parascope_tl.analysis.forecasting import Forecast, near
from parascope_tl.cli import main
from parascope_tl.commands.watch import Watch
from parascope_tl.decoders.baselines import Cheat
from parascope_tl.decoders.controls import PreviousParagraph
from parascope_tl.engine import route

SETTINGS = {"max_tokens": 60, "temperature": 1.0, "seed": 2, "ignore_eos": True}


class Spy(pt.Continuation):
    def guess(self, acts, **settings):
        self.seen = [*getattr(self, "seen", []), acts]
        return super().guess(acts, **settings)


@pytest.fixture(params=["plain steps", "static steps"])
def writer(request, folder_of, monkeypatch):
    monkeypatch.setattr(route, "STATIC_STEP_DEVICES", ("cuda", "cpu") if request.param == "static steps" else ())
    return pt.Scope.load(folder_of("llama"), dtype="float32", fast="max", boundary=pt.BoundaryRule("letters", "[a-h]"))


def test_watching_changes_no_token_and_forecasts_come_first(writer, embedder):
    events, decoder = [], Spy(writer)
    watched = pt.watch(
        writer, "The sea", decoder, show=events.append, embedder=embedder, decoding={"max_tokens": 9}, **SETTINGS
    )
    (document,) = writer.write("The sea", **SETTINGS)
    assert watched.document == document
    assert list(watched.forecasts.truth) == [own.text for own in document.paragraphs]
    assert len(document.paragraphs) > 3
    assert_close(pt.Activations.concatenate(decoder.seen).values, writer.capture(document).values)
    assert all(own.documents[0].tokens == document.tokens[: own.rows[0].position + 1] for own in decoder.seen)
    expected = embedder.cosine(list(watched.forecasts.truth), list(watched.forecasts.text)).cosine
    assert list(watched.forecasts.cosine) == pytest.approx(list(expected), abs=1e-5)
    shown, spans = "", writer.boundary.spans(document.text)
    for event in events:
        if isinstance(event, str):
            shown += event
        elif event.cosine is None:
            assert len(shown) == spans[event.paragraph][0]
        else:
            assert len(shown) >= spans[event.paragraph][1]
    assert shown.strip().startswith(document.text.strip().rstrip("\ufffd"))


def test_a_callback_stops_before_the_paragraph(writer, embedder):
    (whole,) = writer.write("The sea", **SETTINGS)
    stop, topics = near("Monster trucks", embedder, threshold=0.99999), iter(["tea", "the sea", "Monster trucks"])
    decoder = PreviousParagraph()
    decoder.guess = lambda acts, **settings: [[next(topics)]]
    watched = pt.watch(writer, "The sea", decoder, callback=stop, show=None, embedder=embedder, **SETTINGS)
    assert watched.document.finish == "stopped"
    assert watched.document.tokens == whole.tokens[: whole.paragraphs[2].boundary + 1]
    assert list(watched.forecasts.truth.isna()) == [False, False, True]
    assert not stop(Forecast(0, "Something else entirely"))


def test_a_decoder_that_sees_the_truth_is_refused(llama):
    with pytest.raises(pt.ParascopeError, match="cannot forecast"):
        pt.watch(llama, "The sea", Cheat(llama, 5))


def test_the_command_prints_no_terminal_escapes(folder_of, embedder, capsys):
    flags = ["--model", folder_of("llama"), "--embedder", embedder.name, "--temperature", "9", "--max-tokens", "300"]
    main(["watch", "The sea", *flags])
    printed = capsys.readouterr().out
    assert printed.index("[forecast]") < printed.index("[cosine")
    assert not set(printed) & set("\x1b\x07\x08\r")
    main(["watch", "The sea", *flags, "--stop-near", "tides", "--threshold", "-1"])
    assert "Stopped: that forecast is near tides" in capsys.readouterr().out


def test_the_command_forecasts_with_the_best_decoder_at_hand(trained, embedder, tmp_path):
    def chosen(**options):
        return Watch(prompt="Hi", embedder=embedder.name, device="cpu", **options).load_decoding()[1].name

    assert chosen(model=trained.corpus.model.name) == "guided"
    for part in ("corpus", "paragraph-oracle"):  # all that there is while `train` is still at work
        shutil.copytree(trained.folder / part, tmp_path / part)
    assert chosen(trained=tmp_path) == "oracle"
