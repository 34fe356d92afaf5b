"""The decoder, trained folder and topic pairs that the options name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..analysis.topic_pairs import TopicPair, builtin_pairs, read_pairs
from ..decoders.base import Decoder
from ..decoders.continuation import Continuation
from ..decoders.trained import Trained
from ..errors import ParascopeError, require_positive
from ..lens.scope import Scope
from . import paragraph_decoding
from .options import Decoding, FromTrained, OnPairs, ParagraphDecoding


def check_decoder(options: Decoding) -> None:
    """Before the model is loaded."""
    if options.trained:
        Trained(options.trained)
    elif options.decoder != "continuation":
        raise ParascopeError(
            f"The {options.decoder} decoder must be trained. Give --trained, from `parascope-tl train`."
        )


def load_decoder(options: Decoding, scope: Scope) -> Decoder:
    if options.decoder == "continuation" or options.trained is None:
        return Continuation(scope)
    trained = Trained(options.trained)
    return trained.tae(scope) if options.decoder == "tae" else trained.paragraph_oracle(scope)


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
