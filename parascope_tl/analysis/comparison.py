"""Several decoders on the same rows, each scored against the true paragraphs."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from ..decoders.base import Decoder
from ..errors import ParascopeError
from ..hooks.activations import Activations


class Written(Decoder):
    """Guesses that were made beforehand, so that they can join a table."""

    def __init__(self, name: str, texts: list[list[str]]) -> None:
        self.name, self._texts = name, texts

    def guess(self, acts: Activations, **settings: Any) -> list[list[str]]:
        return self._texts


def decode_all(decoders: Sequence[Decoder], acts: Activations, **settings: Any) -> pd.DataFrame:
    """One row per method, paragraph and sample, with its `reference` and `candidate`."""
    names = [decoder.name for decoder in decoders]
    if not names or len(set(names)) < len(names):
        raise ParascopeError(f"Pass decoders with different names, not {names}. Set `decoder.name` to rename one.")
    truths = list(zip(acts.rows, acts.paragraphs, (own.is_cut(index) for own, index in acts.sources), strict=True))
    return pd.DataFrame(
        {
            "method": decoder.name,
            "document": row.document,
            "paragraph": row.paragraph,
            "tokens": truth.n_tokens,
            "cut": cut,
            "sample": sample,
            "reference": truth.text,
            "candidate": text,
        }
        for decoder in tqdm(decoders, desc="decoders", unit="decoder", disable=not settings.get("progress", True))
        for (row, truth, cut), texts in zip(truths, decoder.decode(acts, **settings), strict=True)
        for sample, text in enumerate(texts)
    )
