"""Reading a whole document's outline from the prompt's last token."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch

from ..data.chat import ChatModel, quoted
from ..data.corpus import Corpus, Split
from ..decoders.autoencoder import Autoencoder
from ..decoders.base import Decoder
from ..decoders.controls import PreviousParagraph, rows_of_other_documents
from ..decoders.tae import TAE
from ..errors import ParascopeError, require_positive
from ..lens.activations import Activations
from ..maps.examples import Chunks
from ..maps.fitting import default_sites, fit_on_chunks
from ..maps.probe import Origin, Probe, features_of
from ..scoring.cosine import Embedder
from ..scoring.judge import Judge
from ..scoring.statistics import summarise
from ..viz import plots
from .comparison import Written, decode_all

PROBE, SECOND, SAME, UNRELATED = "outline probe", "second outliner", "the outline itself", "another's outline"
_REQUEST = """Text: {text}

Give the outline of this text as a numbered list, with a few words for each main point."""


@dataclass(frozen=True, repr=False)
class Outlines:
    samples: pd.DataFrame
    """Each method's outline of each test document, with its cosine with the first outliner's."""
    probe: Probe
    failed: int
    """How many documents were left out because an outliner gave nothing."""

    @property
    def scores(self) -> pd.DataFrame:
        return summarise(self.samples, "cosine", ["method"], "document")

    def plot(self) -> plots.Plot:
        return plots.violins(self.samples, "method", ["cosine"], [self.scores], truth="outline")

    def judged(self, judge: Judge, documents: int | None = None) -> pd.DataFrame:
        """The rubric's scores for the probe and the ceiling, and for two pairs that show what the judge is worth."""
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


def outline_study(
    corpus: Corpus,
    autoencoder: Autoencoder,
    outliner: ChatModel,
    second_outliner: ChatModel,
    *,
    decoders: Sequence[Decoder] = (),
    embedder: Embedder | None = None,
    train_documents: int = 2000,
    test_documents: int = 160,
    outline_tokens: int = 64,
    **settings: Any,
) -> Outlines:
    """Fit a probe to the outlines' embeddings, and decode the test documents' with it and with `decoders`."""
    require_positive(train_documents=train_documents, test_documents=test_documents, outline_tokens=outline_tokens)
    corpus.require_unseen(autoencoder.held_out, "The autoencoder")
    encoder, embedder, sites = autoencoder.encoder, embedder or Embedder(), default_sites(corpus.sites)
    counts: dict[Split, int] = {
        "train": train_documents,
        "validation": -(-train_documents // 8),
        "test": test_documents,
    }
    rows, outlines, failed = {}, {}, 0
    for split, count in counts.items():
        acts = _prompt_ends(corpus, split, count, [*sites, *(site for own in decoders for site in own.sites)])
        texts = write_outlines(outliner, acts, outline_tokens)
        others = write_outlines(second_outliner, acts, outline_tokens) if split == "test" else texts
        kept = [row for row, both in enumerate(zip(texts, others, strict=True)) if all(both)]
        if len(kept) < 1 + (split != "validation"):
            raise ParascopeError(
                f"The outliners gave {len(kept)} outlines of {len(acts)} {split} documents. Check them."
            )
        rows[split], outlines[split] = acts[kept], [str(texts[row]) for row in kept]
        seconds, failed = [[str(others[row])] for row in kept], failed + len(acts) - len(kept)

    def fit(inputs: Callable[[Activations], torch.Tensor], read: list[str]) -> Probe:
        pairs = [(inputs(rows[split]), encoder.embed(outlines[split]).vectors) for split in list(counts)[:2]]
        train, validation = ([lambda own=own: own] for own in pairs)
        origin = Origin(corpus.model, read, encoder.name, corpus.digest, corpus.settings["test"])
        return _fit(train, validation, origin, embedder.device)

    def prompts(acts: Activations) -> torch.Tensor:
        return encoder.embed([document.prompt for document, _ in acts.sources]).vectors

    test, truths = rows["test"], outlines["test"]
    probe, settings = fit(lambda acts: features_of(acts, sites), sites), {"max_tokens": outline_tokens} | settings
    donors, guessed = (
        rows_of_other_documents(test, settings.get("seed", 0)),
        TAE(probe, autoencoder).decode(test, **settings),
    )
    with torch.no_grad():
        from_prompt = fit(prompts, [])(prompts(test))
    written = {
        PROBE: guessed,
        f"{PROBE}, shuffled": [guessed[donor] for donor in donors],
        "probe on the prompt's embedding": autoencoder.decode(from_prompt, **settings),
        "the prompt": PreviousParagraph().decode(test),
        "auto-decoded": autoencoder.decode(encoder.embed(truths).vectors, **settings),
        SECOND: seconds,
        SAME: [[truth] for truth in truths],
        UNRELATED: [[truths[donor]] for donor in donors],
    }
    table = decode_all([*(Written(*own) for own in written.items()), *decoders], test, **settings)
    truth_of = dict(zip((row.document for row in test.rows), truths, strict=True))
    table = table[["method", "document", "sample", "candidate"]].assign(reference=table.document.map(truth_of))
    return Outlines(table.join(embedder.cosine(list(table.reference), list(table.candidate))), probe, failed)


def _fit(train: Chunks, validation: Chunks, origin: Origin, device: torch.device) -> Probe:
    probe = fit_on_chunks(train, validation, origin, device=device)
    probe.origin = replace(probe.origin, fit=probe.origin.fit | {"target": "outline"})
    return probe


def _prompt_ends(corpus: Corpus, split: Split, documents: int, sites: Sequence[str]) -> Activations:
    acts = corpus.take(split, documents, list(dict.fromkeys(sites)))
    if not (firsts := [place for place, row in enumerate(acts.rows) if row.paragraph == 0]):
        raise ParascopeError(f"The documents in {corpus.folder} have no prompts, so there is no token to read.")
    return acts[firsts]
