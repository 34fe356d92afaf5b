"""The decoder, trained folder and topic pairs that the options name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import defaults
from ..analysis.topic_pairs import TopicPair, builtin_pairs, read_pairs
from ..decoders.base import Decoder
from ..decoders.continuation import Continuation
from ..decoders.trained import Trained
from ..errors import ParascopeError, require_positive
from ..scope import Scope
from ..scoring.cosine import Embedder, require_independent
from . import paragraph_decoding
from .common import load_scope
from .options import Decoding, FromTrained, OnPairs, ParagraphDecoding


def load_decoding(options: Decoding) -> tuple[Scope, Decoder, Embedder]:
    """The model, the decoder and the scoring embedder. A trained folder brings its own model and boundary rule."""
    if not options.trained:
        if options.decoder not in (None, "continuation"):
            raise ParascopeError(f"{options.decoder} must be trained. Give --trained, from `parascope-tl train`.")
        scope = load_scope(options, options.model or defaults.MODEL)
        return scope, Continuation(scope), Embedder(options.embedder, options.device)
    trained = Trained(options.trained)
    scope = load_model_of(trained, options)
    kinds = {"continuation": Continuation, "tae": trained.tae, "oracle": trained.paragraph_oracle}
    decoder: Any = kinds[options.decoder or "tae"]
    return scope, decoder(scope), Embedder(options.embedder, options.device)


def load_model_of(trained: Trained, options: Decoding | FromTrained) -> Scope:
    require_independent(options.embedder, trained.probe.origin.encoder)
    return load_scope(options, options.model or trained.corpus.model.name, trained.corpus.boundary)


def uses_chat(options: Decoding) -> bool:
    """Not with decoders that were trained without the template."""
    return options.chat and (not options.trained or Trained(options.trained).corpus.settings["sampling"]["chat"])


def open_trained(options: FromTrained, folder: Path) -> Trained:
    if options.trained:
        return Trained(options.trained)
    if not options.quick:
        raise ParascopeError("Give --trained, the folder that `parascope-tl paragraph-decoding` or `train` made.")
    shared: dict[str, Any] = {name: getattr(options, name) for name in ("model", "device", "dtype", "embedder", "seed")}
    small = ParagraphDecoding(**ParagraphDecoding.quick_defaults, oracle=False, out=folder / "trained")
    paragraph_decoding.run(replace(small, **shared))
    return Trained(folder / "trained")


def choose_pairs(options: OnPairs) -> list[TopicPair]:
    require_positive(pair_count=options.pair_count, reference_tokens=options.reference_tokens)
    return (read_pairs(options.pairs) if options.pairs else builtin_pairs())[: options.pair_count]
