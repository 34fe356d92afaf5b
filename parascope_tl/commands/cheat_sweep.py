"""`parascope-tl cheat-sweep` and experiments/cheat_sweep.py."""

from ..analysis.cheat_curve import cheat_sweep
from ..analysis.paragraphs import held_out_rows
from ..data.writing_prompts import builtin_prompts
from ..decoders.baselines import AutoDecoded
from ..decoders.trained import Trained
from ..errors import require_positive
from ..scoring.planning import MIN_TOKENS
from ..viz.report import Report
from .choosing import load_decoding
from .common import sampling_of
from .options import CheatSweep
from .results_report import scores_by_method
from .run_folder import experiment


def run(options: CheatSweep) -> None:
    require_positive(documents=options.documents, cheats=min(options.cheats, default=0))
    sampling, trained = sampling_of(options), Trained(options.trained) if options.trained else None
    with experiment(options) as output:
        scope, decoder, embedder = load_decoding(options)
        decoders = [decoder]
        if trained:
            decoders.append(AutoDecoded(trained.autoencoder(scope)))
            acts = held_out_rows(scope, trained.corpus, decoders, options.documents)
        else:
            prompts, writing = (
                list(builtin_prompts(options.documents, options.seed)),
                sampling | {"max_tokens": options.document_tokens},
            )
            acts = scope.write_and_capture(prompts, decoders[0].sites, chat=options.chat, **writing)[1]
        curve = cheat_sweep(scope, acts, options.cheats, decoders=decoders, embedder=embedder, **sampling)
        print(curve)
        report = Report(f"How many true tokens is a decoder of {scope.identity.name} worth?")
        report.section(
            "The cheat-k curve",
            f"For paragraphs of at least {MIN_TOKENS} tokens, a blank prompt gets the first k, and the model writes "
            "on. Where k passes a paragraph's length, the whole of it is shown. The level lines are methods that see "
            "none of it, but for auto-decoded. Where one meets the curve is its lookahead.",
        )
        report.figure("cheat", curve.plot(), "Bands are 95% intervals that resample documents.")
        report.table(scores_by_method(curve.scores))
        output.finish(scope, report, curve.scores, curve.samples)
