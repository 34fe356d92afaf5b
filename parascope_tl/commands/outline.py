"""`parascope-tl outline` and experiments/outline.py."""

import pandas as pd

from ..analysis.outline import SAME, UNRELATED, outline_study
from ..data.chat import require_safe_server
from ..errors import require_positive
from ..scoring.cosine import Embedder, require_independent
from ..scoring.judge import Judge
from ..scoring.rubrics import OUTLINE_RUBRIC
from ..viz.report import Report, with_intervals
from .chatting import load_chat
from .choosing import open_trained
from .common import open_autoencoder
from .options import Outline
from .results_report import describe_judge
from .run_folder import experiment

_EXAMPLES = 3


def run(options: Outline) -> None:
    require_safe_server(options.server, options.key_variable)
    require_positive(judged_documents=options.judged_documents)
    with experiment(options) as output:
        trained, cache = open_trained(options, output.folder), output.folder / ".cache"
        autoencoder, embedder = (
            open_autoencoder(options, trained.autoencoder_name),
            Embedder(options.embedder, options.device),
        )
        require_independent(embedder.name, autoencoder.encoder.name)
        names = filter(None, [options.outliner, options.second_outliner, options.judge])
        chats = {name: load_chat(options, name, cache) for name in dict.fromkeys(names)}
        study = outline_study(
            trained.corpus,
            autoencoder,
            chats[options.outliner],
            chats[options.second_outliner],
            embedder=embedder,
            train_documents=options.train_documents,
            test_documents=options.test_documents,
            outline_tokens=options.outline_tokens,
            temperature=options.temperature,
            seed=options.seed,
        )
        print(study)
        report, samples, scores = (
            Report(f"Outlines from the prompt's last token in {trained.corpus.model.name}"),
            study.samples,
            study.scores,
        )
        report.section(
            "Is the outline there before the text?",
            f"{options.outliner} outlines each document. A probe maps the activations at the prompt's last token to "
            "the outline's embedding, and the autoencoder writes that out. The prompt already names the topics, so "
            f"it is the control to beat. The ceiling is {options.second_outliner}, which reads the whole document. "
            f"{study.failed} documents were left out for want of an outline.",
        )
        report.figure("outline", study.plot(), "Cosine with the first outliner's outline.")
        report.table(scores.assign(cosine=with_intervals(scores))[["method", "n", "cosine"]])
        if options.judge:
            judged = study.judged(Judge(chats[options.judge], OUTLINE_RUBRIC), options.judged_documents)
            describe_judge(report, judged, OUTLINE_RUBRIC)
            report.text(f"A judge is worth trusting only if it rates {SAME} at the top and {UNRELATED} at the bottom.")
            samples = samples.join(judged.filter(like="judge_"))
        report.section("Examples")
        for _, own in list(samples.groupby("document", sort=False))[:_EXAMPLES]:
            report.table(pd.DataFrame({"method": own.method, "cosine": own.cosine, "outline": own.candidate}))
        output.finish(None, report, scores, samples)
