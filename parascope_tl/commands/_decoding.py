"""The options that choose a decoder, a trained folder or topic pairs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from .. import defaults
from ..errors import ParascopeError, require_positive
from ._base import Embedding, Experiment, Studying
from .paragraph_decoding import ParagraphDecoding

if TYPE_CHECKING:
    from ..analysis.topic_pairs import TopicPair
    from ..decoders.base import Decoder
    from ..decoders.trained import Trained
    from ..scope import Scope
    from ..scoring.cosine import Embedder


@dataclass(frozen=True, kw_only=True)
class Decoding(Studying, Embedding):
    model: str = ""
    """The model to study. By default that of --trained, or else SmolLM2-1.7B."""
    decoder: Literal["guided", "logits-only", "keywords", "continuation", "tae", "oracle"] | None = None
    """By default the oracle of --trained, or else its TAE. With no folder, continuation, or in `watch` guided."""
    trained: Path | None = None
    """The folder that `train` or `paragraph-decoding` made for this model."""

    untrained_decoder: ClassVar[str] = "continuation"
    """The default without --trained."""

    def check(self) -> None:
        super().check()
        if self.decoder in ("tae", "oracle") and not self.trained:
            raise ParascopeError(f"{self.decoder} must be trained. Give --trained, from `parascope-tl train`.")

    def load_decoding(self) -> tuple[Scope, Decoder, Embedder]:
        """The model, the decoder and the scoring embedder. A trained folder brings its own model and boundary rule."""
        from ..decoders import Continuation, GuidedContinuation, Keywords, LogitsOnly, Trained
        from ..scoring.cosine import Embedder

        kinds: dict[str, Callable[[Scope], Decoder]] = {
            "guided": GuidedContinuation,
            "logits-only": LogitsOnly,
            "keywords": Keywords,
            "continuation": Continuation,
        }
        if self.trained:
            trained = Trained(self.trained)
            scope, default = load_model_of(trained, self), "oracle" if trained.has_paragraph_oracle else "tae"
            kinds |= {"tae": trained.tae, "oracle": trained.paragraph_oracle}
        else:
            scope, default = self.load_scope(self.model or defaults.MODEL), self.untrained_decoder
        return scope, kinds[self.decoder or default](scope), Embedder(self.embedder, self.device)

    def uses_chat(self) -> bool:
        """Not with decoders that were trained without the template."""
        from ..decoders.trained import Trained

        return self.chat and (not self.trained or Trained(self.trained).corpus.settings["sampling"]["chat"])


@dataclass(frozen=True, kw_only=True)
class OnPairs(Experiment):
    pairs: Path | None = None
    """A table with the columns topic_a and topic_b. By default the 20 built-in pairs."""
    pair_count: int | None = None
    """Take only the first so many."""
    reference_tokens: int = 48
    """The longest paragraph that the model writes on a topic."""
    max_tokens: int = 32
    """The longest decoding. The paper has 128."""

    def choose_pairs(self) -> list[TopicPair]:
        from ..analysis.topic_pairs import builtin_pairs, read_pairs

        require_positive(pair_count=self.pair_count, reference_tokens=self.reference_tokens)
        return (read_pairs(self.pairs) if self.pairs else builtin_pairs())[: self.pair_count]


@dataclass(frozen=True, kw_only=True)
class FromTrained(Experiment):
    trained: Path | None = None
    """The folder that `train` or `paragraph-decoding` made. Without it, --quick makes a very small one."""
    model: str = ""
    """Where that folder's model is, if it has moved."""

    def open_trained(self) -> Trained:
        from ..decoders.trained import Trained

        if self.trained:
            return Trained(self.trained)
        if not self.quick:
            raise ParascopeError("Give --trained, the folder that `parascope-tl paragraph-decoding` or `train` made.")
        shared: dict[str, Any] = {
            name: getattr(self, name)
            for name in ("model", "device", "dtype", "date", "fast", "max_speed", "embedder", "seed")
        }
        small = ParagraphDecoding(**ParagraphDecoding.quick_defaults, oracle=False, out=self.folder / "trained")
        replace(small, **shared).execute()
        return Trained(self.folder / "trained")


def load_model_of(trained: Trained, options: Decoding | FromTrained) -> Scope:
    from ..decoders.trained import PROBE
    from ..scoring.cosine import require_independent

    if (trained.folder / PROBE).exists():  # it is fitted after the oracle, which can be used before that
        require_independent(options.embedder, trained.probe.origin.encoder)
    return options.load_scope(options.model or trained.corpus.model.name, trained.corpus.boundary)
