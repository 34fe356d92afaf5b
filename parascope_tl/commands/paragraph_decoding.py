"""`parascope-tl paragraph-decoding` and experiments/paragraph_decoding.py."""

from pathlib import Path

from ..data.chat import require_safe_server
from ..data.corpus import Corpus
from ..decoders.lora_autoencoder import LoraAutoencoder
from ..errors import ParascopeError
from ..maps.examples import Encoder
from ..maps.probe import Probe
from ..scoring.table import score_table
from ..viz.report import Report
from .autoencoder import load_autoencoder, make_autoencoder
from .common import experiment, load_scope
from .corpus import corpus_sources, make_corpus
from .decode import check_decode_settings, decode_held_out
from .options import ParagraphDecoding
from .probe import make_probe
from .report import describe_results
from .score import load_scorers


def run(options: ParagraphDecoding) -> None:
    require_safe_server(options.server, options.key_variable)
    check_decode_settings(options)
    with experiment(options) as output:
        folder = output.folder
        sources = corpus_sources(options, folder / "corpus")
        # Load what can fail by name now, and not after hours of work.
        scope = load_scope(options, options.model, options.boundary)
        embedder, bleurt, judge = load_scorers(options, folder / ".cache")
        given = load_autoencoder(options.autoencoder, scope) if options.autoencoder else None
        if (given.encoder.name if given else options.encoder).split("/")[-1] == embedder.name.split("/")[-1]:
            raise ParascopeError(
                f"{embedder.name} is both the autoencoder's encoder and the scoring embedder, which would flatter "
                "the probe. Change --encoder or --embedder."
            )
        print("1/5 Corpus")
        corpus = make_corpus(options, scope, sources, folder / "corpus")
        for split in ("train", "validation", "test"):
            corpus.take(split, 1, [])  # refuse an empty one before the training
        print("2/5 Autoencoder")
        autoencoder = given or make_autoencoder(options, corpus, folder / "autoencoder")
        print("3/5 Probes")
        probe = _probe(options, corpus, autoencoder.encoder, None, folder / "probe.safetensors")
        context_probe = _probe(options, corpus, autoencoder.encoder, [], folder / "context-probe.safetensors")
        print("4/5 Decoding")
        probes = (probe, context_probe)
        decoded = decode_held_out(options, scope, corpus, probes, autoencoder, options.seed, folder / ".cache")
        print("5/5 Scoring")
        scored = decoded.join(score_table(decoded, embedder, bleurt, judge, specificity=True))
        report = Report(f"Decoding the next paragraph of {options.model}")
        if isinstance(autoencoder, LoraAutoencoder):
            report.text(
                f"TAE, the context probe and auto-decoded write at most {autoencoder.design.tokens} tokens, which is "
                f"all that the autoencoder was taught. The other methods write up to {options.max_tokens}."
            )
        output.finish(scope, report, describe_results(report, scored), scored)


def _probe(options: ParagraphDecoding, corpus: Corpus, encoder: Encoder, sites: list[str] | None, path: Path) -> Probe:
    if path.exists() and (probe := Probe.load(path)).origin.corpus == corpus.digest:
        return probe
    return make_probe(options, corpus, encoder, sites, path)
