"""The built-in autoencoder: a sentence encoder, and a small language model that writes an embedding out."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from ..data.corpus import Corpus
from ..errors import require_positive
from ..files.formats import Format
from ..hooks.identity import ModelIdentity
from ..hooks.interventions import Inject
from ..oracle.adapter import Adapter
from ..oracle.jobs import adapter_layout, training_job
from ..oracle.trainer import Example, Training, train
from ..probes.encoders import mark_of, require_unchanged
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..text.sampling import Sampling
from .autoencoder import Autoencoder
from .base import slot_prompt, write_paragraphs
from .projection import Projection
from .training_rows import answer_tokens, embeddings_of, training_rows

FORMAT = Format("autoencoder", 2)
FILE = "autoencoder.safetensors"
LAYOUT = adapter_layout(FORMAT, FILE)
TRAINING = Training(batch_size=8, rate=1e-3)


@dataclass(frozen=True)
class Design:
    tokens: int = 32
    """How much of a text it learns to write, and so the most that it writes."""
    slots: int = 4
    """How many prompt positions carry the embedding."""
    site: str = "blocks.0.hook_resid_pre"
    scale: float = 4.0
    rank: int = 16


class LoraAutoencoder(Autoencoder):
    def __init__(self, encoder: Embedder, adapter: Adapter, projection: Projection, design: Design) -> None:
        self.encoder, self.adapter, self.design = encoder, adapter, design
        self.projection = projection.to(adapter.scope.device)
        self.prompt = slot_prompt(adapter.scope, design.slots)
        self.record: dict[str, Any] = {}
        """How it was trained."""

    @property
    def identity(self) -> Any:
        return [self.encoder, self.adapter, self.projection, self.design]

    def inject(self, embeddings: Float[Tensor, "row width"]) -> list[Inject]:
        slots = list(range(1, self.design.slots + 1))
        return [Inject(self.design.site, at=slots, value=self.projection(embeddings), scale=self.design.scale)]

    @torch.no_grad()
    def decode(self, embeddings: Float[Tensor, "row width"], **settings: Any) -> list[list[str]]:
        settings["max_tokens"] = min(settings.get("max_tokens", Sampling.max_tokens), self.design.tokens)
        return write_paragraphs(
            self.adapter.scope, [self.prompt] * len(embeddings), self.inject(embeddings), **settings
        )

    def save(self, folder: str | Path) -> None:
        self.adapter.save(folder, LAYOUT)
        manifest = {
            "encoder": self.encoder.name,
            "encoder_mark": mark_of(self.encoder),
            "model": asdict(self.adapter.scope.identity),
            "design": asdict(self.design),
            "held_out": self.held_out,
            "record": self.record,
        }
        FORMAT.save(Path(folder) / FILE, self.projection.state_dict(), manifest)  # last: it marks the folder whole

    @classmethod
    def load(
        cls, folder: str | Path, scope: Scope | None = None, device: str | torch.device | None = None, **options: Any
    ) -> Self:
        """`scope` is used if it holds the model that the autoencoder writes with. Otherwise that is loaded in the
        same type, and `options` go to `Scope.load`."""
        tensors, manifest = FORMAT.load(Path(folder) / FILE)
        model = ModelIdentity(**manifest["model"])
        if scope is None or not model.matches(scope.identity):
            options = options | {"dtype": scope.dtype} if scope else options
            scope = Scope.load(model.name, device=device, revision=model.revision, **options)
        model.require(scope.identity, f"The autoencoder in {folder}")
        projection = Projection(*tensors["weight"].shape)
        projection.load_state_dict(tensors)
        encoder = Embedder(manifest["encoder"], scope.device)
        require_unchanged(encoder, manifest.get("encoder_mark"), f"The autoencoder in {folder}")
        loaded = cls(encoder, Adapter.load(scope, folder), projection, Design(**manifest["design"]))
        loaded.held_out, loaded.record = manifest["held_out"], manifest["record"]
        return loaded


def train_autoencoder(
    corpus: Corpus,
    folder: str | Path,
    scope: Scope,
    encoder: Embedder,
    *,
    design: Design | None = None,
    training: Training = TRAINING,
    paragraphs: int = 100_000,
) -> LoraAutoencoder:
    """Teach `scope`'s model to write up to `paragraphs` of the training paragraphs from their embeddings.

    The result is saved in `folder`. A stopped run resumes, and a finished one is loaded.
    """
    folder, design = Path(folder), design or Design()
    require_positive(paragraphs=paragraphs, tokens=design.tokens, slots=design.slots, rank=design.rank)
    job = {
        "corpus": corpus.digest,
        "encoder": encoder.name,
        "paragraphs": paragraphs,
    }
    training = training.with_defaults(batch_size=8, rate=1e-3)
    job |= asdict(design) | asdict(training)
    adapter = Adapter.create(scope, design.rank, 2 * design.rank, seed=training.seed)
    with training_job(folder, LAYOUT, scope, job, encoder) as checkpoint:
        if checkpoint is None:
            return LoraAutoencoder.load(folder, scope)
        parts = dict(training_rows(corpus, [], paragraphs, scope))
        tokens = [own for acts in parts.values() for own in answer_tokens(scope, acts)]
        embeddings = torch.cat([embeddings_of(corpus, shard, acts, encoder) for shard, acts in parts.items()])
        projection = Projection(embeddings.shape[1], design.slots, scope.model.cfg.d_model)
        projection.start_from_words(embeddings, tokens, scope.token_embeddings)
        autoencoder = LoraAutoencoder(encoder, adapter, projection, design)
        examples = [Example(autoencoder.prompt, own[: design.tokens]) for own in tokens]
        autoencoder.record = {"rows": len(examples)} | train(
            adapter, examples, lambda rows: autoencoder.inject(embeddings[rows]), training, projection, checkpoint
        )
        autoencoder.held_out = corpus.settings["test"]
        autoencoder.save(folder)
    return autoencoder
