"""Guesses that read no activations."""

from collections.abc import Sequence
from typing import Any

from ..errors import require_positive
from ..hooks.activations import Activations
from ..scope import Scope
from ..text.sampling import Sampling
from .autoencoder import Autoencoder
from .base import BLANK, Decoder, blank_prompt, per_row, sample_paragraphs, write_paragraphs


class Blind(Decoder):
    """The floor: what the model writes after the blank prompt alone."""

    name = "blind"

    def __init__(self, scope: Scope, *, blank: str = BLANK) -> None:
        self.scope, self.prompt = scope, blank_prompt(scope, blank)

    def guess(self, acts: Activations, **settings: Any) -> list[list[str]]:
        return write_paragraphs(self.scope, [self.prompt] * len(acts), **settings)


class Cheat(Decoder):
    """The blank prompt and the paragraph's first `k` tokens, which count as part of the guess."""

    sees_truth = True

    def __init__(self, scope: Scope, k: int, *, blank: str = BLANK) -> None:
        require_positive(k=k)
        self.scope, self.k, self.name, self.blank = scope, k, f"cheat-{k}", blank

    def guess(self, acts: Activations, **settings: Any) -> list[list[str]]:
        return cheat_guesses(self.scope, acts, [self.k], blank=self.blank, **settings)[0]


def cheat_guesses(
    scope: Scope, acts: Activations, ks: Sequence[int], blank: str = BLANK, **settings: Any
) -> list[list[list[str]]]:
    """For each k, each row's samples, all from one batch."""
    acts.model.require(scope.identity, "The capture")
    prompt = blank_prompt(scope, blank)
    shown = [document.paragraph_tokens(index)[:k] for k in ks for document, index in acts.sources]
    rows = per_row(sample_paragraphs(scope, [prompt + own for own in shown], **settings), len(shown))
    texts = [
        [scope.boundary.first_unit(scope.codec.decode(start + own.text_tokens)) for own in row]
        for start, row in zip(shown, rows, strict=True)
    ]
    return per_row(texts, len(ks))


class Regenerated(Decoder):
    """The ceiling: the model writes again from the whole context."""

    name = "regenerated"

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def guess(self, acts: Activations, **settings: Any) -> list[list[str]]:
        acts.model.require(self.scope.identity, "The capture")
        contexts = [own.tokens[: row.position + 1] for (own, _), row in zip(acts.sources, acts.rows, strict=True)]
        # Near the end of the model's context there is room for less, as there was for the true paragraph.
        wanted = settings.pop("max_tokens", Sampling.max_tokens)
        limits = [min(wanted, self.scope.model.cfg.n_ctx - len(context)) for context in contexts]
        texts: dict[int, list[str]] = {}
        for limit in set(limits):
            rows = [row for row, own in enumerate(limits) if own == limit]
            written = write_paragraphs(self.scope, [contexts[row] for row in rows], max_tokens=limit, **settings)
            texts |= zip(rows, written, strict=True)
        return [texts[row] for row in range(len(acts))]


class AutoDecoded(Decoder):
    """The ceiling of TAE ParaScope: the true paragraph through the autoencoder."""

    name = "auto-decoded"
    sees_truth = True

    def __init__(self, autoencoder: Autoencoder) -> None:
        self.autoencoder = autoencoder

    def guess(self, acts: Activations, **settings: Any) -> list[list[str]]:
        embeddings = self.autoencoder.encoder.embed([paragraph.text for paragraph in acts.paragraphs])
        return self.autoencoder.decode(embeddings.vectors, **settings)
