"""`parascope-tl train`."""

from __future__ import annotations

from collections.abc import Iterable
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
    from ..decoders.oracle import OracleParaScope
    from ..probes.encoders import Encoder
    from ..probes.probe import Probe
    from ..scope import Scope
    from ._output import Outputs


_WINDOW = 8


@dataclass(frozen=True)
class Stages:
    corpus: Corpus
    autoencoder: Autoencoder
    probes: tuple[Probe, Probe]
    """On activations, and on the context alone."""
    oracle: OracleParaScope | None


@dataclass(frozen=True, kw_only=True)
class TrainSettings(CorpusSettings, AutoencoderSettings, ProbeSettings, ParagraphOracleSettings):
    def stage_outputs(self, folder: Path, with_autoencoder: bool = True, with_oracle: bool = True) -> Outputs:
        """What `train_decoders` writes."""
        from ..data import corpus
        from ..decoders import lora_autoencoder, oracle, trained
        from ..probes.probe import FORMAT

        outputs: Outputs = {folder / trained.CORPUS: corpus.LAYOUT}
        outputs |= {folder / trained.PROBE: FORMAT, folder / trained.CONTEXT_PROBE: FORMAT}
        if with_autoencoder:
            outputs[folder / trained.AUTOENCODER] = lora_autoencoder.LAYOUT
        if with_oracle:
            outputs[folder / trained.PARAGRAPH_ORACLE] = oracle.LAYOUT
        return outputs

    def train_decoders(
        self,
        scope: Scope,
        sources: Iterable[Source],
        folder: Path,
        autoencoder: Autoencoder | None = None,
        with_oracle: bool = True,
    ) -> Stages:
        from ..data.corpus import stored_sites
        from ..decoders import trained
        from ..oracle.config import layers_at, sites_of
        from ..probes.fitting import default_sites

        print("Corpus")
        wanted, stored = (
            sites_of(layers_at(scope.n_layers, self.oracle_design().depths)),
            stored_sites(folder / trained.CORPUS),
        )
        # A corpus that was begun keeps its sites. The oracle captures any that it then lacks.
        also = [site for site in stored if site.endswith("hook_resid_post")] if stored else wanted * with_oracle
        corpus = self.make_corpus(scope, sources, folder / trained.CORPUS, also)
        for split in ("train", "validation", "test"):
            corpus.take(split, 1, [])  # refuse an empty one before the training
        print("Autoencoder")
        autoencoder = autoencoder or self.make_autoencoder(corpus, folder / trained.AUTOENCODER)
        print("Probes")
        sites = scope.sites(self.sites) + scope.sites() * self.keep_stream if self.sites else corpus.sites
        probe = self._probe(
            corpus, autoencoder.encoder, default_sites(list(dict.fromkeys(sites))), folder / trained.PROBE
        )
        context_probe = self._probe(corpus, autoencoder.encoder, [], folder / trained.CONTEXT_PROBE)
        oracle = None
        if with_oracle:
            print("Oracle ParaScope")
            oracle = self.make_paragraph_oracle(scope, corpus, probe, autoencoder, folder / trained.PARAGRAPH_ORACLE)
        return Stages(corpus, autoencoder, (probe, context_probe), oracle)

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
    """From a model's name to a corpus, an autoencoder, probes and both oracles. Run it again to resume."""

    out: Path
    """The folder, which other commands take as --trained."""
    question_texts: int = 400
    """Built-in texts for each task of the oracle that answers questions."""

    name = "train"
    section = "First steps"

    def outputs(self) -> Outputs:
        from ..decoders.trained import ORACLE
        from ..oracle.config import LAYOUT
        from ._output import FORMAT

        # config.json is not written here, but `Trained` reads it.
        outputs: Outputs = {self.out: "folder", self.out / "config.json": FORMAT, self.out / ORACLE: LAYOUT}
        return outputs | self.stage_outputs(self.out)

    def run(self) -> None:
        from ..decoders import trained
        from ..files.outputs import exclusive
        from ..oracle.questions import Drill, training_questions
        from ..oracle.sources import BUILTIN, load_instructions, load_tasks
        from ..oracle.trainer import Training
        from ..oracle.training import train_oracle

        require_positive(question_texts=self.question_texts)
        with exclusive(folder := self.out):
            sources = self.corpus_sources(folder / trained.CORPUS)
            scope = self.load_scope(self.model, self.boundary)
            corpus = self.train_decoders(scope, sources, folder).corpus
            if not scope.tokenizer.chat_template:
                print("This model has no chat template, so it gets no oracle for questions.")
                return
            print("Oracle for questions")
            # The model's own writing is more varied than the generated passages.
            passages = [own.text for own in corpus.take("train", -(-self.question_texts // 2), []).documents.values()]
            instructions = load_instructions(BUILTIN, self.question_texts) if scope.codec.takes_system_prompt else []
            questions = training_questions(
                scope.codec,
                load_tasks(),
                passages,
                instructions,
                texts=self.question_texts,
                drill=Drill(window=_WINDOW),
                seed=self.seed,
            )
            training = Training(seed=self.seed)
            train_oracle(scope, questions, folder / trained.ORACLE, layers=min(6, scope.n_layers), training=training)
        print(f"Done. Open it with pt.Trained({str(folder)!r}), or give it to a command as --trained.")
