"""The built-in autoencoder: a sentence encoder, and a small language model that writes an embedding out."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self, Unpack

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..data.corpus import Corpus
from ..errors import require_positive
from ..files.formats import Format
from ..hooks.activations import Activations
from ..hooks.identity import ModelIdentity
from ..hooks.interventions import Inject
from ..oracle.adapter import Adapter
from ..oracle.jobs import adapter_layout, training_job
from ..oracle.trainer import Example, Training, train
from ..probes.encoders import ShardEmbeddings, mark_of, require_unchanged
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..text.sampling import Sampling, shows_sampling
from .autoencoder import Autoencoder
from .base import DecodingOptions, write_paragraphs
from .training_rows import training_rows

FORMAT = Format("autoencoder", 2)
FILE = "autoencoder.safetensors"
LAYOUT = adapter_layout(FORMAT, FILE)
TRAINING = Training(batch_size=8, rate=1e-3)


@dataclass(frozen=True)
class AutoencoderConfig:
    """The shape of the built-in autoencoder.

    Args:
        tokens: How much of a text it learns to write, and so the most that it writes.
        slots: How many prompt positions carry the embedding.
        site: The hook point at which the embedding is injected.
        scale: The strength of that injection.
        rank: The rank of the LoRA adapter.
    """

    tokens: int = 32
    slots: int = 4
    site: str = "blocks.0.hook_resid_pre"
    scale: float = 4.0
    rank: int = 16


def slot_prompt(scope: Scope, slots: int) -> list[int]:
    """Positions 1 to `slots` are for injected vectors. Stored adapters were trained on exactly these ids."""
    return [scope.codec.start, *scope.codec.encode_part(" ?")[-1:] * slots, *scope.codec.encode_part("\n")]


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
    """The built-in autoencoder, from `train_autoencoder` or `LoraAutoencoder.load`.

    Args:
        encoder: The sentence encoder.
        adapter: The language model that writes, with its LoRA adapter.
        projection: The map from an embedding to the injected vectors.
        design: Its shape.
    """

    def __init__(self, encoder: Embedder, adapter: Adapter, projection: Projection, design: AutoencoderConfig) -> None:
        self.encoder, self.adapter, self.design = encoder, adapter, design
        self.projection = projection.to(adapter.scope.device)
        self.prompt = slot_prompt(adapter.scope, design.slots)
        self.record: dict[str, Any] = {}
        """How it was trained."""

    @property
    def identity(self) -> Any:
        return [self.encoder, self.adapter, self.projection, self.design]

    def _inject(self, embeddings: Float[Tensor, "row width"]) -> list[Inject]:
        slots = list(range(1, self.design.slots + 1))
        return [Inject(self.design.site, at=slots, value=self.projection(embeddings), scale=self.design.scale)]

    @torch.no_grad()
    @shows_sampling()
    def decode(self, embeddings: Float[Tensor, "row width"], **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        settings["max_tokens"] = min(settings.get("max_tokens", Sampling.max_tokens), self.design.tokens)
        return write_paragraphs(
            self.adapter.scope, [self.prompt] * len(embeddings), self._inject(embeddings), **settings
        )

    def save(self, folder: str | Path) -> None:
        """Write a PEFT adapter and the projection.

        Args:
            folder: Where they go.
        """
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
        cls,
        folder: str | Path,
        scope: Scope | None = None,
        device: str | torch.device | None = None,
        *,
        dtype: str | torch.dtype | None = None,
        trust_remote_code: bool = False,
        fast: bool = True,
    ) -> Self:
        """Open a saved autoencoder.

        Args:
            folder: Where it was saved.
            scope: Shared if it holds the model that the autoencoder writes with. Otherwise that model is loaded, in
                the type of `scope`.
            device: Where that model is loaded.
            dtype: Its type, if there is no `scope`.
            trust_remote_code: Run code that comes with it.
            fast: False runs it on the reference route, as a `scope` on that route also does.
        """
        tensors, manifest = FORMAT.load(Path(folder) / FILE)
        model = ModelIdentity(**manifest["model"])
        if scope is None or not model.matches(scope.identity):
            options: dict[str, Any] = {"dtype": scope.dtype if scope else dtype, "trust_remote_code": trust_remote_code}
            options["fast"] = fast and (scope is None or scope.fast)
            scope = Scope.load(model.name, device=device, revision=model.revision, **options)
        model.require(scope.identity, f"The autoencoder in {folder}")
        projection = Projection(*tensors["weight"].shape)
        projection.load_state_dict(tensors)
        encoder = Embedder(manifest["encoder"], scope.device)
        require_unchanged(encoder, manifest.get("encoder_mark"), f"The autoencoder in {folder}")
        loaded = cls(encoder, Adapter.load(scope, folder), projection, AutoencoderConfig(**manifest["design"]))
        loaded.held_out, loaded.record = manifest["held_out"], manifest["record"]
        return loaded


def train_autoencoder(
    corpus: Corpus,
    folder: str | Path,
    scope: Scope,
    encoder: Embedder,
    *,
    design: AutoencoderConfig | None = None,
    training: Training = TRAINING,
    paragraphs: int = 100_000,
) -> LoraAutoencoder:
    """Teach a model to write a corpus's training paragraphs from their embeddings.

    Args:
        corpus: Gives the paragraphs.
        folder: Where the result is saved. A stopped run resumes there, and a finished one is loaded.
        scope: The model that learns to write. It need not be the corpus's.
        encoder: Gives the embeddings.
        design: The autoencoder's shape.
        training: By default one epoch, in batches of 8, at a learning rate of 1e-3.
        paragraphs: The most paragraphs to train on.
    """
    folder, design = Path(folder), design or AutoencoderConfig()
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
        prompt = slot_prompt(scope, design.slots)
        tokens = [answer for acts in parts.values() for answer in _answers(scope, prompt, acts)]
        embeddings = torch.cat(
            [
                ShardEmbeddings(corpus, shard, encoder).embed([paragraph.text for paragraph in acts.paragraphs]).vectors
                for shard, acts in parts.items()
            ]
        )
        projection = Projection(embeddings.shape[1], design.slots, scope.model.cfg.d_model)
        projection.start_from_words(embeddings, tokens, scope.token_embeddings)
        autoencoder = LoraAutoencoder(encoder, adapter, projection, design)
        examples = [Example(prompt, answer[: design.tokens]) for answer in tokens]
        autoencoder.record = {"rows": len(examples)} | train(
            adapter, examples, lambda rows: autoencoder._inject(embeddings[rows]), training, projection, checkpoint
        )
        autoencoder.held_out = corpus.settings["test"]
        autoencoder.save(folder)
    return autoencoder


def _answers(scope: Scope, prompt: list[int], acts: Activations) -> list[list[int]]:
    """Each row's paragraph in `scope`'s tokens, with an EOS if it really ended."""
    eos = scope.tokenizer.eos_token_id
    return [
        scope.codec.encode_after(prompt, document.paragraphs[index].text, literal=True)
        + ([] if document.is_cut(index) else [eos])
        for document, index in acts.sources
    ]
