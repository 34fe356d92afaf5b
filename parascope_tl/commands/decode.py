"""`parascope-tl decode`."""

from pathlib import Path

import pandas as pd

from ..analysis.comparison import decode_all
from ..analysis.paragraphs import Remembered, held_out_rows, standard_decoders, with_shuffled
from ..data.corpus import Corpus
from ..decoders.oracle import OracleParaScope
from ..errors import ParascopeError, require_positive
from ..files.atomic import write_json_lines
from ..files.cache import Cache
from ..probes.probe import Probe
from ..scope import Scope
from .common import cache_beside, load_scope, open_autoencoder, records, require_json_lines
from .options import Decode, DecodeSettings
from .stages import Stages


def run(options: Decode) -> None:
    require_json_lines(options.out)
    check_decode_settings(options)
    corpus, probes = Corpus(options.corpus), (Probe.load(options.probe), Probe.load(options.context_probe))
    scope = load_scope(options, options.model or corpus.model.name, corpus.boundary)
    autoencoder = open_autoencoder(options, options.autoencoder, scope)
    oracle = OracleParaScope.load(scope, options.oracle) if options.oracle else None
    stages = Stages(corpus, autoencoder, probes, oracle)
    decoded = decode_held_out(options, scope, stages, options.seed, cache_beside(options.out))
    write_json_lines(options.out, records(decoded.assign(encoder=autoencoder.encoder.name)))
    print(f"Decodings: {options.out}")


def check_decode_settings(options: DecodeSettings) -> None:
    require_positive(test_documents=options.test_documents, samples=options.samples, max_tokens=options.max_tokens)
    if options.test_documents == 1:
        raise ParascopeError("--test-documents must be 2 or more, because the shuffled control needs another.")
    require_positive(cheats=min(options.cheats, default=None))


def decode_held_out(options: DecodeSettings, scope: Scope, stages: Stages, seed: int, cache: Path) -> pd.DataFrame:
    corpus, probes, autoencoder, oracle = stages.corpus, stages.probes, stages.autoencoder, stages.oracle
    if oracle:
        corpus.require_unseen(oracle.held_out, "The oracle")
    for probe in probes:
        probe.require_testable_on(corpus)
    corpus.require_unseen(autoencoder.held_out, "The autoencoder")
    decoders = standard_decoders(scope, *probes, autoencoder, options.cheats, oracle)
    acts = held_out_rows(scope, corpus, decoders, options.test_documents)
    made_from = [corpus.digest, repr(scope), [probe.origin for probe in probes], autoencoder.identity]
    with_oracle = [*made_from, oracle.slots.design, oracle.record] if oracle else None
    remembered = [
        Remembered(own, Cache(cache), with_oracle if own.name.startswith(OracleParaScope.name) else made_from)
        for own in decoders
    ]
    return decode_all(
        with_shuffled(remembered),
        acts,
        samples=options.samples,
        max_tokens=options.max_tokens,
        temperature=corpus.settings["sampling"]["temperature"],
        seed=seed,
    )
