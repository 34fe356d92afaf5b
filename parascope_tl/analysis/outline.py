"""Reading a whole document's outline from the prompt's last token."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, Unpack

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from .. import defaults
from ..data.chat import ChatModel, quoted
from ..data.corpus import Corpus
from ..data.splits import Split
from ..decoders.autoencoder import Autoencoder
from ..decoders.base import Decoder
from ..decoders.controls import PreviousParagraph, rows_of_other_documents
from ..decoders.tae import TAE
from ..errors import ParascopeError, require_positive
from ..hooks.activations import Activations
from ..probes.encoders import Encoder
from ..probes.fitting import FitConfig, default_sites, fit_on_chunks, origin_in
from ..probes.probe import Probe, features_of
from ..scoring.cosine import Embedder
from ..scoring.judge import Judge
from ..scoring.statistics import summarise
from ..text.sampling import SamplingOptions, shows_sampling
from ..viz import plots
from .comparison import Precomputed, decode_all

PROBE, SECOND, SAME, UNRELATED = "outline probe", "second outliner", "the outline itself", "another's outline"
_REQUEST = """Text: {text}

Give the outline of this text as a numbered list, with a few words for each main point."""


@dataclass(frozen=True, repr=False)
class Outlines:
    """What `outline_study` found.

    Args:
        samples: Each method's outline of each test document, with its cosine with the first outliner's.
        probe: The map from the prompt's last activations to the outline's embedding.
        failed: How many documents were left out because an outliner gave nothing.
    """

    samples: pd.DataFrame
    probe: Probe
    failed: int

    @property
    def scores(self) -> pd.DataFrame:
        """Each method's mean cosine, with an interval that resamples documents."""
        return summarise(self.samples, "cosine", ["method"], "document")

    def plot(self, ax: plots.Ax = None) -> plots.Figure:
        """Plot the spread of each method's cosines.

        Args:
            ax: Axes to draw on. By default a new figure is made.
        """
        return plots.violins(self.samples, "method", ["cosine"], [self.scores], truth="outline", ax=ax)

    def judged(self, judge: Judge, documents: int | None = None) -> pd.DataFrame:
        """Have a judge rate the probe's and the second outliner's outlines, and two pairs that show what it is worth.

        Args:
            judge: A `Judge` with `OUTLINE_RUBRIC`.
            documents: How many test documents to rate. By default all are.
        """
        chosen = self.samples.document.unique()[:documents]
        rows = self.samples[
            self.samples.document.isin(chosen) & self.samples.method.isin([PROBE, SECOND, SAME, UNRELATED])
        ]
        return rows.join(judge.score(list(rows.reference), list(rows.candidate)).set_index(rows.index))

    def __repr__(self) -> str:
        return self.scores.round(3).to_string(index=False)


def write_outlines(chat: ChatModel, acts: Activations, max_tokens: int = 64) -> list[str | None]:
    """Of each row's document. None marks a failure."""
    requests = [_REQUEST.format(text=quoted(document.text)) for document, _ in acts.sources]
    return chat.ask(requests, _without_preamble, max_tokens)


def _without_preamble(reply: str) -> str | None:
    """A line such as "Here is the outline:" would make every outline resemble every other."""
    return re.sub(r"\A(?:\s*[^\W\d].*:[^\S\n]*(?:\n|\Z))+", "", reply).strip() or None


@shows_sampling(max_tokens=64)
def outline_study(
    corpus: Corpus,
    autoencoder: Autoencoder,
    outliner: ChatModel,
    second_outliner: ChatModel,
    *,
    decoders: Sequence[Decoder] = (),
    embedder: Embedder | None = None,
    train_documents: int = defaults.TRAIN_DOCUMENTS,
    test_documents: int = defaults.TEST_DOCUMENTS,
    outline_tokens: int = 64,
    **settings: Unpack[SamplingOptions],
) -> Outlines:
    """Read a whole document's outline from the activations at its prompt's last token.

    Args:
        corpus: The documents and their activations.
        autoencoder: Embeds the outlines, and turns the probe's output back into text.
        outliner: The chat model whose outlines are the truth.
        second_outliner: Another chat model. Its agreement with the first is the ceiling.
        decoders: Further decoders to try on the test documents.
        embedder: What scores the texts.
        train_documents: How many documents the probe is fitted on.
        test_documents: How many are decoded.
        outline_tokens: The longest outline, and the default of `max_tokens`.
        **settings: The decoders' sampling settings.
    """
    require_positive(train_documents=train_documents, test_documents=test_documents, outline_tokens=outline_tokens)
    corpus.require_unseen(autoencoder.held_out, "The autoencoder")
    encoder, embedder, sites = autoencoder.encoder, embedder or Embedder(), default_sites(corpus.sites)
    settings = {"max_tokens": outline_tokens, **settings}

    def outlined(split: Split, documents: int, *outliners: ChatModel) -> _Outlined:
        acts = _prompt_ends(
            corpus, split, documents, [*sites, *(site for decoder in decoders for site in decoder.sites)]
        )
        return _Outlined.of(acts, split, outliners, outline_tokens)

    known = [outlined("train", train_documents, outliner), outlined("validation", -(-train_documents // 8), outliner)]
    test = outlined("test", test_documents, outliner, second_outliner)
    probe, control = (_fit(corpus, known, encoder, inputs, embedder.device) for inputs in (sites, list[str]()))
    written = _write_each_way(test, probe, control, autoencoder, settings)
    table = decode_all(
        [*(Precomputed(name, texts) for name, texts in written.items()), *decoders], test.acts, **settings
    )
    truth_of = dict(zip((row.document for row in test.acts.rows), test.outlines[0], strict=True))
    table = table[["method", "document", "sample", "candidate"]].assign(reference=table.document.map(truth_of))
    scored = table.join(embedder.cosine(list(table.reference), list(table.candidate)))
    return Outlines(scored, probe, sum(split.failed for split in [*known, test]))


@dataclass(frozen=True)
class _Outlined:
    """The rows that every outliner gave an outline of."""

    acts: Activations
    outlines: list[list[str]]
    """By outliner, then by row."""
    failed: int

    @classmethod
    def of(cls, acts: Activations, split: Split, outliners: Sequence[ChatModel], max_tokens: int) -> Self:
        replies = [write_outlines(outliner, acts, max_tokens) for outliner in outliners]
        kept = [row for row, outlines in enumerate(zip(*replies, strict=True)) if all(outlines)]
        if len(kept) < 1 + (split != "validation"):
            raise ParascopeError(
                f"The outliners gave {len(kept)} outlines of {len(acts)} {split} documents. Check them, or raise "
                "outline_tokens, since a reply that is all preamble does not count."
            )
        return cls(acts[kept], [[str(outlines[row]) for row in kept] for outlines in replies], len(acts) - len(kept))

    def features(self, encoder: Encoder, sites: Sequence[str]) -> Float[Tensor, "row input"]:
        """With no sites, the embeddings of the prompts, or of whole conversations."""
        if sites:
            return features_of(self.acts, sites)
        return encoder.embed(["\n\n".join(document.texts_before(0)) for document, _ in self.acts.sources]).vectors


def _fit(corpus: Corpus, known: list[_Outlined], encoder: Encoder, sites: list[str], device: torch.device) -> Probe:
    train, validation = ((split.features(encoder, sites), encoder.embed(split.outlines[0]).vectors) for split in known)
    origin = origin_in(corpus, encoder, sites, target="outline")
    return fit_on_chunks([lambda: train], [lambda: validation], origin, FitConfig(device=device))


def _write_each_way(
    test: _Outlined, probe: Probe, control: Probe, autoencoder: Autoencoder, settings: SamplingOptions
) -> dict[str, list[list[str]]]:
    (truths, seconds), encoder = test.outlines, autoencoder.encoder
    donors = rows_of_other_documents(test.acts, settings.get("seed", 0))
    guessed = TAE(probe, autoencoder).decode(test.acts, **settings)
    with torch.no_grad():
        from_prompt = control(test.features(encoder, []))
    return {
        PROBE: guessed,
        f"{PROBE}, shuffled": [guessed[donor] for donor in donors],
        "probe on the prompt's embedding": autoencoder.decode(from_prompt, **settings),
        "the prompt": PreviousParagraph().decode(test.acts),
        "auto-decoded": autoencoder.decode(encoder.embed(truths).vectors, **settings),
        SECOND: [[second] for second in seconds],
        SAME: [[truth] for truth in truths],
        UNRELATED: [[truths[donor]] for donor in donors],
    }


def _prompt_ends(corpus: Corpus, split: Split, documents: int, sites: Sequence[str]) -> Activations:
    acts = corpus.take(split, documents, list(dict.fromkeys(sites)))
    if not (firsts := [place for place, row in enumerate(acts.rows) if row.paragraph == 0]):
        raise ParascopeError(
            f"The documents in {corpus.folder} have no prompts, or no row at a prompt's end, so there is no token to "
            "read. Make the corpus with prompts, and without --part answer."
        )
    return acts[firsts]
