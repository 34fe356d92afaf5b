"""The built-in autoencoder: a sentence encoder, and a small language model that writes an embedding out."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..data.corpus import Corpus
from ..errors import ParascopeError, require_positive
from ..files.folders import exclusive, require_same_settings
from ..files.formats import Format
from ..lens.interventions import Inject
from ..lens.provenance import ModelIdentity
from ..lens.sampling import Sampling
from ..lens.scope import Scope
from ..maps.examples import ShardEmbeddings
from ..oracle.adapter import Adapter
from ..oracle.trainer import Example, Training, train
from ..scoring.cosine import Embedder
from .autoencoder import Autoencoder
from .base import write_paragraphs

FORMAT = Format("autoencoder", 1)
FILE = "autoencoder.safetensors"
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


class Projection(nn.Module):
    """From a centred embedding to one direction per slot. With no bias, a probe's shrunken guess works as well."""

    centre: Float[Tensor, " width"]

    def __init__(self, width: int, slots: int, d_model: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.weight: Float[Tensor, "width slot d_model"] = nn.Parameter(torch.zeros(width, slots, d_model))

    def forward(self, embeddings: Float[Tensor, "row width"]) -> Float[Tensor, "row slot d_model"]:
        centred = embeddings.to(self.centre) - self.centre
        return einops.einsum(centred, self.weight, "row width, width slot d_model -> row slot d_model")

    @torch.no_grad()
    def start_from_words(
        self, embeddings: Float[Tensor, "row width"], texts: Sequence[list[int]], words: Float[Tensor, "vocab d_model"]
    ) -> None:
        """Start as the map to the mean of a text's rarer word vectors, which the model can already read."""
        ids = torch.tensor([token for text in texts for token in set(text)])
        offsets = torch.tensor([0, *(len(set(text)) for text in texts[:-1])]).cumsum(dim=0)
        rarity = torch.log((len(texts) + 1) / ids.bincount()[ids])
        table = words.cpu().float()
        bags = nn.functional.embedding_bag(
            ids, table - table.mean(dim=0), offsets, mode="sum", per_sample_weights=rarity
        )
        bags = nn.functional.normalize(bags)
        self.centre.copy_(embeddings.mean(dim=0))
        inputs = embeddings - embeddings.mean(dim=0)
        gram = inputs.T @ inputs
        weight = torch.linalg.solve(gram + (0.1 * gram.diag().mean() + 1e-6) * torch.eye(len(gram)), inputs.T @ bags)
        # Only directions matter, so the size just sets how fast the optimiser moves them.
        self.weight.copy_(einops.rearrange(0.05 * weight / weight.std(), "width d_model -> width 1 d_model"))


class LoraAutoencoder(Autoencoder):
    def __init__(self, encoder: Embedder, adapter: Adapter, projection: Projection, design: Design) -> None:
        self.encoder, self.adapter, self.design = encoder, adapter, design
        self.projection = projection.to(adapter.scope.runner.device)
        codec = adapter.scope.codec
        self.prompt = [codec.start, *codec.encode_part(" ?")[-1:] * design.slots, *codec.encode_part("\n")]
        self.record: dict[str, Any] = {}
        """How it was trained."""

    @property
    def identity(self) -> Any:
        return [self.encoder.name, self.adapter.scope.identity, self.design, self.record]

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
        self.adapter.save(folder)
        manifest = {
            "encoder": self.encoder.name,
            "model": asdict(self.adapter.scope.identity),
            "design": asdict(self.design),
            "held_out": self.held_out,
            "record": self.record,
        }
        FORMAT.save(Path(folder) / FILE, self.projection.state_dict(), manifest)  # last: it marks the folder whole

    @classmethod
    def load(cls, folder: str | Path, scope: Scope | None = None, device: str | torch.device | None = None) -> Self:
        """`scope` is used if it holds the model that the autoencoder writes with; otherwise that is loaded."""
        tensors, manifest = FORMAT.load(Path(folder) / FILE)
        model = ModelIdentity(**manifest["model"])
        if scope is None or scope.identity.fingerprint != model.fingerprint:
            scope = Scope.load(model.name, device=device, revision=model.revision)
        model.require(scope.identity, f"The autoencoder in {folder}")
        projection = Projection(*tensors["weight"].shape)
        projection.load_state_dict(tensors)
        encoder = Embedder(manifest["encoder"], scope.runner.device)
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
        "model": scope.identity.fingerprint,
        "encoder": encoder.name,
        "paragraphs": paragraphs,
    }
    job |= asdict(design) | asdict(training)
    with exclusive(folder):
        if (folder / "job.json").exists():
            require_same_settings(folder, FORMAT.load_manifest(folder / "job.json"), job)
            if (folder / FILE).exists():
                return LoraAutoencoder.load(folder, scope)
        elif (folder / "adapter_config.json").exists():
            raise ParascopeError(f"{folder} already holds an adapter. Use another folder.")
        adapter = Adapter.create(scope, design.rank, 2 * design.rank, seed=training.seed)
        FORMAT.save_manifest(folder / "job.json", job)
        tokens, embeddings = _training_texts(corpus, scope, encoder, paragraphs)
        projection = Projection(embeddings.shape[1], design.slots, scope.model.cfg.d_model)
        projection.start_from_words(embeddings, tokens, scope.runner.backend.root.get_input_embeddings().weight)
        autoencoder = LoraAutoencoder(encoder, adapter, projection, design)
        examples = [Example(autoencoder.prompt, own[: design.tokens]) for own in tokens]
        start, checkpoint = time.perf_counter(), folder / "checkpoint.safetensors"
        losses = train(
            adapter, examples, lambda rows: autoencoder.inject(embeddings[rows]), training, projection, checkpoint
        )
        autoencoder.record = {"rows": len(examples), "seconds": time.perf_counter() - start, "losses": losses}
        autoencoder.held_out = corpus.settings["test"]
        autoencoder.save(folder)
        checkpoint.unlink(missing_ok=True)
    return autoencoder


def _training_texts(
    corpus: Corpus, scope: Scope, encoder: Embedder, most: int
) -> tuple[list[list[int]], Float[Tensor, "row width"]]:
    """Paragraphs' tokens, with an EOS after those that really ended, and their embeddings."""
    tokens: list[list[int]] = []
    vectors = []
    for shard in range(corpus.n_shards):
        if len(tokens) < most and (sources := corpus.shard(shard, "train", []).sources[: most - len(tokens)]):
            texts = [document.paragraphs[index].text for document, index in sources]
            endings = [[] if document.is_cut(index) else [scope.tokenizer.eos_token_id] for document, index in sources]
            tokens += [scope.codec.encode_part(text) + ending for text, ending in zip(texts, endings, strict=True)]
            vectors.append(ShardEmbeddings(corpus, shard, encoder).embed(texts).vectors)
    if len(tokens) < 2:
        raise corpus.empty_split("train")
    return tokens, torch.cat(vectors)
