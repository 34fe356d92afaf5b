"""`parascope-tl train`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import require_positive
from .autoencoder import AutoencoderSettings
from .corpus import CorpusSettings
from .paragraph_oracle import ParagraphOracleSettings
from .probe import ProbeSettings

if TYPE_CHECKING:
    from ..data.corpus import Corpus
    from ..data.corpus_writer import Source
    from ..decoders.autoencoder import Autoencoder
    from ..decoders.oracle import TrainedOracle
    from ..probes.encoders import Encoder
    from ..probes.probe import Probe
    from ..scope import Scope
    from ._output import Outputs


_WINDOW = 8


@dataclass(frozen=True)
class Stages:
    """A corpus, and whatever has been trained for decoding it."""

    corpus: Corpus
    oracles: Sequence[TrainedOracle] = ()
    autoencoder: Autoencoder | None = None
    probe: Probe | None = None
    context_probe: Probe | None = None

    def require_unseen(self) -> None:
        """Refuse any part that may have been trained on the corpus's test documents."""
        for oracle in self.oracles:
            self.corpus.require_unseen(oracle.held_out, "The oracle", oracle.seen_texts)
        for probe in filter(None, (self.probe, self.context_probe)):
            probe.require_testable_on(self.corpus)
        if self.autoencoder:
            self.corpus.require_unseen(self.autoencoder.held_out, "The autoencoder")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(CorpusSettings, AutoencoderSettings, ProbeSettings, ParagraphOracleSettings):
    def stage_outputs(self, folder: Path, oracles: Sequence[str], with_autoencoder: bool = True) -> Outputs:
        """What `train_decoders` writes."""
        from ..data import corpus
        from ..decoders import lora_autoencoder, oracle, trained
        from ..probes.probe import FORMAT

        outputs: Outputs = {folder / trained.CORPUS: corpus.LAYOUT}
        outputs |= {folder / trained.PROBE: FORMAT, folder / trained.CONTEXT_PROBE: FORMAT}
        if with_autoencoder:
            outputs[folder / trained.AUTOENCODER] = lora_autoencoder.LAYOUT
        return outputs | {folder / name: oracle.LAYOUT for name in oracles}

    def make_stream_corpus(self, scope: Scope, sources: Iterable[Source], folder: Path) -> Corpus:
        """The corpus of a trained folder. It stores the residual stream too, which most decoders read."""
        from ..data.corpus import stored_sites
        from ..decoders.trained import CORPUS

        print("Corpus")
        # A corpus that was begun keeps its sites. A decoder captures any that it then lacks.
        stream, stored = scope.sites(), stored_sites(folder / CORPUS)
        also = [site for site in stored if site in stream] if stored else stream
        return self.make_corpus(scope, sources, folder / CORPUS, also)

    def train_decoders(
        self, scope: Scope, corpus: Corpus, folder: Path, oracles: Sequence[str], autoencoder: Autoencoder | None = None
    ) -> Stages:
        """Train the oracles whose folders are named, and then TAE ParaScope's parts, which take longer to pay off."""
        from ..decoders import trained
        from ..probes.fitting import default_sites

        for split in ("train", "validation", "test"):
            corpus.take(split, 1, [])  # refuse an empty one before the training
        finished = []
        for name in oracles:
            is_control = name == trained.LOGITS_ORACLE
            print("Its control, on the logits alone" if is_control else "Oracle ParaScope")
            finished.append(self.make_paragraph_oracle(scope, corpus, folder / name, is_control))
            if not is_control:
                print(f"It can be used now, while the rest trains: --trained {folder}")
        print("Autoencoder")
        autoencoder = autoencoder or self.make_autoencoder(corpus, folder / trained.AUTOENCODER)
        print("Probes")
        sites = scope.sites(self.sites) + scope.sites() * self.keep_stream if self.sites else corpus.sites
        probe = self._probe(
            corpus, autoencoder.encoder, default_sites(list(dict.fromkeys(sites))), folder / trained.PROBE
        )
        context_probe = self._probe(corpus, autoencoder.encoder, [], folder / trained.CONTEXT_PROBE)
        return Stages(corpus, finished, autoencoder, probe, context_probe)

    def _probe(self, corpus: Corpus, encoder: Encoder, sites: list[str], path: Path) -> Probe:
        from .. import processes
        from ..files.outputs import require_same_settings
        from ..probes.probe import Probe

        origin = Probe.load(path).origin if path.exists() else None
        processes.wait()
        if origin and origin.corpus == corpus.digest:
            stored = {"sites": origin.sites, "encoder": origin.encoder, "solver": origin.fit["solver"]}
            require_same_settings(path.parent, stored, {"sites": sites, "encoder": encoder.name, "solver": self.solver})
        else:
            self.make_probe(corpus, encoder, sites, path)
        return Probe.load(path)  # always from the file, so that a resumed run has the very same


@dataclass(frozen=True, kw_only=True)
class TrainAll(TrainSettings):
    """Train Oracle ParaScope, then TAE ParaScope and an oracle for questions. Run it again to resume."""

    out: Path
    """The folder, which other commands take as --trained."""
    question_texts: int = 400
    """Built-in texts for each task of the oracle that answers questions."""

    name = "train"
    section = "First steps"

    def outputs(self) -> Outputs:
        from ..decoders.trained import ORACLE, PARAGRAPH_ORACLE
        from ..oracle.config import LAYOUT
        from ._output import FORMAT

        # config.json is not written here, but `Trained` reads it.
        outputs: Outputs = {self.out: "folder", self.out / "config.json": FORMAT, self.out / ORACLE: LAYOUT}
        outputs[self.out / ORACLE / ".cache"] = "folder"
        return outputs | self.stage_outputs(self.out, [PARAGRAPH_ORACLE])

    def run(self) -> None:
        from ..decoders import trained
        from ..files.outputs import exclusive
        from ..oracle.questions import Drill, training_questions
        from ..oracle.sources import BUILTIN, load_instructions, load_tasks
        from ..oracle.tasks import held_out_labels
        from ..oracle.trainer import Training
        from ..oracle.training import default_injection, train_oracle
        from ..oracle.written import written_questions

        require_positive(question_texts=self.question_texts)
        with exclusive(folder := self.out):
            sources = self.corpus_sources(folder / trained.CORPUS)
            scope = self.load_scope(self.model, self.boundary)
            corpus = self.make_stream_corpus(scope, sources, folder)
            self.train_decoders(scope, corpus, folder, [trained.PARAGRAPH_ORACLE])
            if not scope.tokenizer.chat_template:
                print("This model has no chat template, so it gets no oracle for questions.")
                return
            print("Oracle for questions")
            # The model's own writing is more varied than the generated passages.
            passages = [doc.text for doc in corpus.take("train", -(-self.question_texts // 2), []).documents.values()]
            instructions = load_instructions(BUILTIN, self.question_texts) if scope.codec.takes_system_prompt else []
            out, drill, tasks = folder / trained.ORACLE, Drill(window=_WINDOW), load_tasks()
            is_own_layer = default_injection(out) == "own-layer"
            questions = training_questions(
                scope.codec,
                tasks,
                passages,
                instructions,
                texts=self.question_texts,
                drill=drill,
                varied=is_own_layer,
                seed=self.seed,
            )
            if is_own_layer:
                questions += written_questions(
                    scope,
                    self.question_texts,
                    drill=drill,
                    avoid=held_out_labels(tasks),
                    seed=self.seed,
                    cache=out / ".cache",
                )
            layers = None if is_own_layer else min(6, scope.n_layers)
            train_oracle(scope, questions, out, layers=layers, training=Training(seed=self.seed))
        print(f"Done. Open it with pt.Trained({str(folder)!r}), or give it to a command as --trained.")
