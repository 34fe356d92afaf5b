"""`parascope-tl probe`."""

from pathlib import Path

from ..data.corpus import Corpus
from ..files.atomic import require_not_folder
from ..probes.encoders import Encoder
from ..probes.fitting import fit_probe, measure_probe
from ..probes.probe import Probe
from .autoencoder import load_encoder
from .options import FitProbe, ProbeSettings


def run(options: FitProbe) -> None:
    require_not_folder(options.out)
    corpus = Corpus(options.corpus)
    sites = corpus.take("train", 1).select(options.sites).sites if options.sites else None
    encoder = load_encoder(options.encoder, options.device)
    make_probe(options, corpus, encoder, [] if options.context_only else sites, options.out)


def make_probe(options: ProbeSettings, corpus: Corpus, encoder: Encoder, sites: list[str] | None, path: Path) -> Probe:
    probe = fit_probe(corpus, encoder, sites=sites, solver=options.solver, device=options.device, seed=options.seed)
    probe.save(path)
    figures = probe.origin.fit | (measure_probe(probe, corpus, encoder) if corpus.settings["test"] else {})
    shown = (
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in figures.items()
    )
    print(f"Probe: {path}, {', '.join(shown)}")
    return probe
