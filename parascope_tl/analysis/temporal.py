"""Decoding at each token around a boundary, to find when the next paragraph's topic appears."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
import pandas as pd

from ..decoders.base import BLANK, Decoder
from ..decoders.continuation import Continuation
from ..errors import ParascopeError, require_positive
from ..hooks.activations import Activations, Row
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..scoring.statistics import summarise
from ..text.documents import Document
from ..text.sampling import Sampling, SamplingOptions, shows_sampling
from ..viz import plots
from ..viz.views import View, token_view
from .topic_pairs import TopicPair, as_pairs, builtin_pairs, write_in_turn

REFERENCES = {"first": "first paragraph", "second": "second paragraph", "unrelated": "another pair's second paragraph"}


@dataclass(frozen=True, repr=False)
class Temporal:
    """What `temporal_scan` found.

    Args:
        pairs: The topics.
        documents: One for each pair.
        samples: Each decoded text, with its `offset` from the boundary and its cosine with each reference.
    """

    pairs: list[TopicPair]
    documents: list[Document]
    samples: pd.DataFrame

    @property
    def curve(self) -> pd.DataFrame:
        """The mean cosines at each offset. Intervals resample pairs, or samples if there is only one pair."""
        return self._summary(self.samples, "offset")

    @property
    def phases(self) -> pd.DataFrame:
        """The mean cosines before the boundary, at it and after it."""
        names = np.sign(self.samples.offset).map({-1: "before", 0: "at the boundary", 1: "after"})
        return self._summary(self.samples.assign(phase=names), "phase")

    def plot(self, ax: plots.Ax = None) -> plots.Figure:
        """Plot the curve of all pairs, if there are several, and that of the first.

        Args:
            ax: Axes to draw on, one for each of those. By default a new figure is made.
        """
        pair = self.pairs[0]
        panels = [self.curve.assign(panel=f"All {len(self.pairs)} pairs")] if len(self.pairs) > 1 else []
        example = self._summary(self.samples[self.samples.pair == 0], "offset")
        panels.append(example.assign(panel=f"{pair.topic_a}, then {pair.topic_b}"))
        labels = "tokens after the boundary", "cosine of the decoded text"
        return plots.curves(pd.concat(panels), "offset", "reference", "panel", *labels, ax=ax)

    def show(self, pair: int = 0) -> View:
        """Colour a document's tokens: blue where the decoding is nearer the second paragraph, red where the first.

        Args:
            pair: The index of the pair.
        """
        samples, document = self.samples[self.samples.pair == pair], self.documents[pair]
        lean = (samples.second - samples["first"]).groupby(samples.position).mean()
        scores = lean.reindex(range(len(document.tokens)), fill_value=0.0).tolist()
        boundaries = [paragraph.boundary for paragraph in document.paragraphs]
        label = "cosine with the second paragraph minus cosine with the first"
        return token_view(document.pieces, scores, boundaries, limit=1, label=label)

    def _summary(self, samples: pd.DataFrame, by: str) -> pd.DataFrame:
        scores = samples.melt(["pair", by], [name for name in REFERENCES if name in samples], "reference", "cosine")
        table = summarise(scores, "cosine", ["reference", by], "pair" if samples.pair.nunique() > 1 else None)
        return table.assign(reference=table.reference.map(REFERENCES))

    def __repr__(self) -> str:
        return self.phases.to_string(index=False, float_format="{:.3f}".format)


@shows_sampling(samples=64, max_tokens=32)
def temporal_scan(
    scope: Scope,
    pairs: Sequence[TopicPair | tuple[str, str]] | None = None,
    *,
    decoder: Decoder | None = None,
    embedder: Embedder | None = None,
    reach: int = 10,
    step: int = 1,
    replace_token: bool = False,
    reference_tokens: int = 48,
    chat: bool | None = None,
    **settings: Unpack[SamplingOptions],
) -> Temporal:
    """Decode each token around a boundary, to find when the next paragraph's topic appears.

    Args:
        scope: The model.
        pairs: Each becomes a document with a paragraph on its first topic, then one on its second. By default there
            are 20.
        decoder: What turns a token's activations into text. By default it is `Continuation`.
        embedder: What scores the texts.
        reach: How many tokens before and after the boundary are read.
        step: Read every n-th of them.
        replace_token: Put a blank line in each token's place as it is read.
        reference_tokens: The longest true paragraph.
        chat: False gives a chat model the plain documents that a base model gets.
        **settings: The decoder's sampling settings.
    """
    settings = {"samples": 64, "max_tokens": 32, **settings}
    Sampling.of(**settings)  # refuse a bad setting before any work
    require_positive(reach=reach, step=step)
    topics, decoder = builtin_pairs() if pairs is None else as_pairs(pairs), decoder or Continuation(scope)
    if not decoder.sites:
        raise ParascopeError(f"{decoder.name} reads no activations, so it is the same at every token.")
    embedder = embedder or Embedder(device=scope.device)
    documents, seconds = write_in_turn(scope, topics, embedder, reference_tokens, chat)
    offsets = [offset for offset in range(-reach, reach + 1) if offset % step == 0]
    places = pd.DataFrame(
        (pair, offset, position)
        for pair, (document, second) in enumerate(zip(documents, seconds, strict=True))
        for offset in offsets
        if 0 <= (position := document.paragraphs[second].boundary + offset) < len(document.tokens)
    ).set_axis(["pair", "offset", "position"], axis="columns")
    acts = _read(scope, documents, seconds, places, decoder.sites, replace_token)
    samples = places.assign(text=decoder.decode(acts, **settings)).explode("text")
    samples = samples.assign(sample=samples.groupby(level=0).cumcount()).reset_index(drop=True)

    firsts, nexts = (
        [document.paragraphs[n + back].text for document, n in zip(documents, seconds, strict=True)] for back in (-1, 0)
    )
    texts = {"first": firsts, "second": nexts} | ({"unrelated": nexts[1:] + nexts[:1]} if len(topics) > 1 else {})
    references = {name: [by_pair[pair] for pair in samples.pair] for name, by_pair in texts.items()}
    return Temporal(topics, documents, samples.join(embedder.cosines(references, list(samples.text))))


def _read(
    scope: Scope,
    documents: Sequence[Document],
    seconds: Sequence[int],
    places: pd.DataFrame,
    sites: Sequence[str],
    replace_token: bool,
) -> Activations:
    """The inputs are starts of one another, so each document is run once."""
    inputs, rows = [], []
    for pair, offset, position in places.itertuples(index=False):
        document, second = documents[pair], seconds[pair]
        tokens = document.tokens[: position + 1]
        if replace_token and offset:
            # The document's own blank line, unless the tokenizer merged that into the full stop.
            blank = document.tokens[document.paragraphs[second - 1].end : document.paragraphs[second].boundary + 1]
            tokens = tokens[:-1] + (blank or scope.codec.encode_after(tokens[:-1], BLANK))
        inputs.append(tokens)
        rows.append(Row(pair, (position,), second))
    return replace(scope.capture(inputs, sites, at=-1), rows=rows, documents=dict(enumerate(documents)))
