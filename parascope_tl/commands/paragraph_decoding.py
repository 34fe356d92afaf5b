"""`parascope-tl paragraph-decoding` and experiments/paragraph_decoding.py."""

from ..data.chat import require_safe_server
from ..decoders.lora_autoencoder import LoraAutoencoder
from ..scoring.cosine import require_independent
from ..scoring.table import score_table
from ..viz.report import Report
from .common import load_scope, open_autoencoder
from .corpus import corpus_sources
from .decode import check_decode_settings, decode_held_out
from .options import ParagraphDecoding
from .results_report import describe_results
from .run_folder import experiment
from .score import load_scorers
from .stages import train_decoders


def run(options: ParagraphDecoding) -> None:
    require_safe_server(options.server, options.key_variable)
    check_decode_settings(options)
    with experiment(options) as output:
        folder = output.folder
        sources = corpus_sources(options, folder / "corpus")
        # Load what can fail by name now, and not after hours of work.
        scope = load_scope(options, options.model, options.boundary)
        embedder, bleurt, judge = load_scorers(options, folder / ".cache")
        given = open_autoencoder(options, options.autoencoder, scope) if options.autoencoder else None
        require_independent(embedder.name, given.encoder.name if given else options.encoder)
        stages = train_decoders(options, scope, sources, folder, given, options.oracle)
        print("Decoding")
        decoded, autoencoder = (
            decode_held_out(options, scope, stages, options.seed, folder / ".cache"),
            stages.autoencoder,
        )
        print("Scoring")
        scored = decoded.join(score_table(decoded, embedder, bleurt, judge, specificity=True))
        report = Report(f"Decoding the next paragraph of {options.model}")
        if isinstance(autoencoder, LoraAutoencoder):
            report.text(
                f"TAE, the context probe and auto-decoded write at most {autoencoder.design.tokens} tokens, which is "
                "all that the autoencoder was taught. "
                + f"The oracle writes at most {2 * options.oracle_tokens}. " * options.oracle
                + f"No method writes more than {options.max_tokens}."
            )
        output.finish(scope, report, describe_results(report, scored), scored)
