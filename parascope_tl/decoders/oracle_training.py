"""Training Oracle ParaScope on a corpus."""

from dataclasses import asdict
from pathlib import Path

from .. import defaults
from ..data.corpus import Corpus
from ..errors import require_positive
from ..hooks.activations import Activations
from ..oracle.adapter import Adapter
from ..oracle.jobs import training_job
from ..oracle.trainer import Example, Training, train
from ..scope import Scope
from ..text.documents import Document
from .oracle import FILE, FORMAT, LAYOUT, OracleParaScope, OracleParaScopeConfig, TrainedOracle
from .training_rows import training_rows


def train_paragraph_oracle(
    corpus: Corpus,
    folder: str | Path,
    scope: Scope,
    *,
    config: OracleParaScopeConfig | None = None,
    training: Training | None = None,
    paragraphs: int = defaults.ORACLE_PARAGRAPHS,
) -> TrainedOracle:
    """Teach a model to write the start of each training paragraph from the states at its boundary.

    Args:
        corpus: Gives the paragraphs. If it did not store the residual stream, its documents are run again.
        folder: Where the result is saved. A stopped run resumes there, and a finished one is loaded.
        scope: The corpus's model.
        config: The oracle's shape.
        training: By default one epoch, in batches of 8, at a learning rate of 5e-4.
        paragraphs: The most paragraphs to train on. Their states are all in memory at once.
    """
    folder, config = Path(folder), config or OracleParaScopeConfig()
    training = (training or Training()).with_defaults(batch_size=8, rate=5e-4)
    require_positive(paragraphs=paragraphs)
    corpus.model.require(scope.identity, f"The corpus in {corpus.folder}")
    if _holds_finished_version_1(folder, corpus) and not config.logits_only:
        print(f"{folder} holds an oracle of an earlier design, which is kept. Delete it to train a new one.")
        return OracleParaScope.load(scope, folder)
    job = {"corpus": corpus.digest, "paragraphs": paragraphs} | asdict(config) | asdict(training)
    with training_job(folder, LAYOUT, scope, job) as checkpoint:
        if checkpoint is None:
            return OracleParaScope.load(scope, folder)
        oracle = OracleParaScope(scope, Adapter.create(scope, config.rank, 2 * config.rank, seed=training.seed), config)
        acts = Activations.concatenate([part for _, part in training_rows(corpus, oracle.sites, paragraphs, scope)])
        answers = [_tokens_after_boundary(document, index)[: config.tokens] for document, index in acts.sources]
        examples = list(map(Example, oracle.prompts(acts), answers))
        record = train(oracle.adapter, examples, lambda rows: oracle.hooks(acts[rows]), training, None, checkpoint)
        oracle.record = {"rows": len(examples)} | record
        oracle.held_out, oracle.seen_texts = corpus.settings["test"], corpus.seen_texts
        oracle.save(folder)
    return oracle


def _tokens_after_boundary(document: Document, index: int) -> list[int]:
    """The ids as they were written, with the separator or the EOS, so that the oracle learns where to stop."""
    paragraph, *later = document.paragraphs[index:]
    return document.tokens[paragraph.boundary + 1 : max(paragraph.end, later[0].boundary + 1) if later else None]


def _holds_finished_version_1(folder: Path, corpus: Corpus) -> bool:
    job = FORMAT.load_manifest(path) if FORMAT.wrote(path := folder / LAYOUT.manifest) else {}
    return "depths" in job and job["corpus"] == corpus.digest and (folder / FILE).exists()
