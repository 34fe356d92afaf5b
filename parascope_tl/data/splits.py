"""Which documents of a corpus are for training, validation and testing."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from scipy.cluster.hierarchy import DisjointSet

from ..text.documents import Document

Split = Literal["train", "validation", "test"]
_MOST_HELD_OUT_FIRST: tuple[Split, ...] = ("test", "validation", "train")


def split_of_key(key: str, test: float, validation: float) -> Split:
    place = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) / 2**64
    return "test" if place < test else "validation" if place < test + validation else "train"


def text_key(text: str) -> str:
    """The same for texts that differ only in case or white space."""
    return hashlib.sha256(" ".join(text.casefold().split()).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class SplitRule:
    """A document's split follows from a hash, so that it is the same in every corpus that holds the document.

    Args:
        by: What is hashed: 'prompt' where the model wrote the texts, and 'text' where they were given.
        test: The share of test documents.
        validation: The share of validation documents.
        exceptions: By `text_key`, the split of each text that the hash alone does not settle.
    """

    by: Literal["prompt", "text"]
    test: float
    validation: float
    exceptions: dict[str, Split]

    @classmethod
    def fit(cls, documents: Iterable[Document], settings: Mapping[str, Any]) -> Self:
        """The rule for a corpus with these documents and settings. Version 1 split all documents by prompt."""
        rule = cls(settings.get("split_by", "prompt"), settings["test"], settings["validation"], {})
        find = rule._texts_that_share_prompts if rule.by == "text" else rule._texts_in_several_splits
        return replace(rule, exceptions=find(documents))

    def split_of(self, document: Document) -> Split | None:
        key = text_key(document.text)
        if self.by == "text":
            return self.exceptions.get(key) or self._hashed(key)
        split = self._hashed(document.prompt or document.text)
        return split if self.exceptions.get(key, split) == split else None

    def _hashed(self, key: str) -> Split:
        return split_of_key(key, self.test, self.validation)

    def _texts_that_share_prompts(self, documents: Iterable[Document]) -> dict[str, Split]:
        """Texts that are linked by prompts, however indirectly, all follow the one with the least key."""
        groups, first_text = DisjointSet(), dict[str, str]()
        for document in documents:
            groups.add(key := text_key(document.text))
            if document.prompt.strip():
                groups.merge(key, first_text.setdefault(text_key(document.prompt), key))
        splits = ((group, self._hashed(min(group))) for group in groups.subsets())
        return {key: split for group, split in splits for key in sorted(group) if self._hashed(key) != split}

    def _texts_in_several_splits(self, documents: Iterable[Document]) -> dict[str, Split]:
        """Such a text stays in the most held-out of its splits, and is left out of the others."""
        found = defaultdict[str, set[Split]](set)
        for document in filter(lambda document: document.paragraphs, documents):
            found[text_key(document.text)].add(self._hashed(document.prompt or document.text))
        return {key: min(splits, key=_MOST_HELD_OUT_FIRST.index) for key, splits in found.items() if len(splits) > 1}
