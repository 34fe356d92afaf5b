"""The stages that train decoders, in the one folder that `Trained` opens."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .. import processes
from ..data.corpus import Corpus, stored_sites
from ..data.corpus_writer import Source
from ..decoders import trained
from ..decoders.autoencoder import Autoencoder
from ..decoders.oracle import OracleParaScope
from ..files.folders import require_same_settings
from ..oracle.config import layers_at, sites_of
from ..probes.encoders import Encoder
from ..probes.fitting import default_sites
from ..probes.probe import Probe
from ..scope import Scope
from .autoencoder import make_autoencoder
from .corpus import make_corpus
from .options import ParagraphDecoding, TrainAll
from .paragraph_oracle import make_paragraph_oracle, oracle_design
from .probe import make_probe


@dataclass(frozen=True)
class Stages:
    corpus: Corpus
    autoencoder: Autoencoder
    probes: tuple[Probe, Probe]
    """On activations, and on the context alone."""
    oracle: OracleParaScope | None


def train_decoders(
    options: ParagraphDecoding | TrainAll,
    scope: Scope,
    sources: Iterable[Source],
    folder: Path,
    autoencoder: Autoencoder | None = None,
    with_oracle: bool = True,
) -> Stages:
    print("Corpus")
    wanted, stored = (
        sites_of(layers_at(scope.n_layers, oracle_design(options).depths)),
        stored_sites(folder / trained.CORPUS),
    )
    # A corpus that was begun keeps its sites. The oracle captures any that it then lacks.
    also = [site for site in stored if site.endswith("hook_resid_post")] if stored else wanted * with_oracle
    corpus = make_corpus(options, scope, sources, folder / trained.CORPUS, also)
    for split in ("train", "validation", "test"):
        corpus.take(split, 1, [])  # refuse an empty one before the training
    print("Autoencoder")
    autoencoder = autoencoder or make_autoencoder(options, corpus, folder / trained.AUTOENCODER)
    print("Probes")
    sites = scope.sites(options.sites) + scope.sites() * options.keep_stream if options.sites else corpus.sites
    probe = _probe(
        options, corpus, autoencoder.encoder, default_sites(list(dict.fromkeys(sites))), folder / trained.PROBE
    )
    context_probe = _probe(options, corpus, autoencoder.encoder, [], folder / trained.CONTEXT_PROBE)
    oracle = None
    if with_oracle:
        print("Oracle ParaScope")
        oracle = make_paragraph_oracle(options, scope, corpus, probe, autoencoder, folder / trained.PARAGRAPH_ORACLE)
    return Stages(corpus, autoencoder, (probe, context_probe), oracle)


def _probe(
    options: ParagraphDecoding | TrainAll, corpus: Corpus, encoder: Encoder, sites: list[str], path: Path
) -> Probe:
    origin = Probe.load(path).origin if path.exists() else None
    processes.wait()
    if origin and origin.corpus == corpus.digest:
        stored = {"sites": origin.sites, "encoder": origin.encoder, "solver": origin.fit["solver"]}
        require_same_settings(path.parent, stored, {"sites": sites, "encoder": encoder.name, "solver": options.solver})
    else:
        make_probe(options, corpus, encoder, sites, path)
    return Probe.load(path)  # always from the file, so that a resumed run has the very same
