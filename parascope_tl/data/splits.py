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


def asked_in(document: Document) -> str:
    """All that the user said. A prompt thus keeps its split under any system prompt or prefilled reply."""
    return "\n\n".join(turn.text for turn in document.turns if turn.role == "user") or document.prompt


def _earlier_replies(document: Document) -> list[str]:
    return [text_key(turn.text) for turn in document.turns[:-1] if turn.role == "assistant"]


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
        split = self._hashed(asked_in(document) or document.text)
        held = [self.exceptions.get(text, split) for text in (key, *_earlier_replies(document))]
        return split if min(split, *held, key=_MOST_HELD_OUT_FIRST.index) == split else None

    def _hashed(self, key: str) -> Split:
        return split_of_key(key, self.test, self.validation)

    def _texts_that_share_prompts(self, documents: Iterable[Document]) -> dict[str, Split]:
        """Texts that are linked, however indirectly, all follow the one with the least key.

        A shared prompt links two texts, and so does a conversation in which one comes before the other.
        """
        groups, first_text, follows = DisjointSet(), dict[str, str](), list[tuple[str, str]]()
        for document in documents:
            groups.add(key := text_key(document.text))
            if (asked := asked_in(document)).strip():
                groups.merge(key, first_text.setdefault(text_key(asked), key))
            follows += [(key, earlier) for earlier in _earlier_replies(document)]
        for key, earlier in follows:
            if earlier in groups:
                groups.merge(key, earlier)
        splits = ((group, self._hashed(min(group))) for group in groups.subsets())
        return {key: split for group, split in splits for key in sorted(group) if self._hashed(key) != split}

    def _texts_in_several_splits(self, documents: Iterable[Document]) -> dict[str, Split]:
        """Such a text stays in the most held-out of its splits, and is left out of the others.

        So is a conversation that has it as an earlier reply.
        """
        found, quoted = defaultdict[str, set[Split]](set), defaultdict[str, set[Split]](set)
        for document in filter(lambda document: document.paragraphs, documents):
            found[text_key(document.text)].add(split := self._hashed(asked_in(document) or document.text))
            for earlier in _earlier_replies(document):
                quoted[earlier].add(split)
        held = {key: min(splits, key=_MOST_HELD_OUT_FIRST.index) for key, splits in found.items()}
        return {key: split for key, split in held.items() if len(found[key] | quoted.get(key, set())) > 1}
