"""Sentence embeddings, and the cosine between texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import einops
import pandas as pd
import torch
from jaxtyping import Bool, Float
from sentence_transformers import SentenceTransformer
from torch import Tensor
from tqdm.auto import tqdm

from ..defaults import EMBEDDER
from ..errors import ParascopeError, loading
from ..hardware import bar_options, length_groups, pick_device
from ..scope import fast_kernels


@dataclass(frozen=True)
class Embeddings:
    """Texts' embeddings.

    Args:
        vectors: One for each text, on the CPU.
        truncated: Which texts were longer than the model reads.
    """

    vectors: Float[Tensor, "text width"]
    truncated: Bool[Tensor, " text"]


class Embedder:
    """A sentence-transformers model, used with no instruction prompt. Its vectors have unit length.

    Args:
        name: A Hugging Face name or a folder.
        device: Where it runs. By default that is the fastest device present.
    """

    def __init__(self, name: str = EMBEDDER, device: str | torch.device | None = None) -> None:
        self.name, self.device = name, pick_device(device)
        with loading("embedder", name):
            self.model = SentenceTransformer(name, device=str(self.device), model_kwargs={"dtype": torch.float32})

    @property
    def cache_key(self) -> list[object]:
        return [self.name, self.model.max_seq_length, self.model.state_dict()]

    def embed(self, texts: Sequence[str], progress: bool = True) -> Embeddings:
        """Embed texts. One that occurs several times is embedded once.

        Args:
            texts: At least one.
            progress: Show a bar.
        """
        if isinstance(texts, str) or not len(texts):
            raise ParascopeError("There is no list of texts to embed. Pass a list with at least one.")
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        unique, limit = list(places), self.model.max_seq_length
        lengths = self._count_tokens(unique)
        read = [min(length, limit) for length in lengths]
        vectors: dict[int, Tensor] = {}
        with (
            fast_kernels(self.model),
            tqdm(total=sum(read), desc="embedding", unit="token", **bar_options(progress)) as bar,
        ):
            for group in length_groups(read, self.device):
                vectors |= zip(group, self._encode([unique[place] for place in group]), strict=True)
                bar.update(sum(read[place] for place in group))
        order = [places[text] for text in texts]
        return Embeddings(torch.stack([vectors[place] for place in order]), torch.tensor(lengths)[order] > limit)

    def cosine(self, references: Sequence[str], candidates: Sequence[str]) -> pd.DataFrame:
        """The cosine between each reference and its candidate.

        Args:
            references: The true texts.
            candidates: A guess for each.

        Returns:
            The columns `cosine`, and `truncated` if the embedder cut either text short.
        """
        if isinstance(references, str) or isinstance(candidates, str):
            raise ParascopeError("Pass two lists of texts, also for a single pair.")
        if len(references) != len(candidates):
            raise ParascopeError(f"There are {len(references)} references and {len(candidates)} candidates. Pair them.")
        both = self.embed([*references, *candidates])
        first, second = both.vectors.chunk(2)
        return pd.DataFrame(
            {
                "cosine": einops.einsum(first, second, "pair width, pair width -> pair").double().numpy(),
                "truncated": einops.reduce(both.truncated, "(side pair) -> pair", "any", side=2).numpy(),
            }
        )

    def cosines(self, references: Mapping[str, Sequence[str]], candidates: Sequence[str]) -> pd.DataFrame:
        """Each candidate's cosine with several references.

        Args:
            references: Named lists, each with a text for every candidate.
            candidates: The guesses.

        Returns:
            A column for each name, and `truncated` if the embedder cut any of a row's texts short.
        """
        scores = self.cosine(
            [text for texts in references.values() for text in texts], list(candidates) * len(references)
        )
        cosines, truncated = (
            einops.rearrange(scores[name].to_numpy(), "(column row) -> row column", column=len(references))
            for name in ("cosine", "truncated")
        )
        return pd.DataFrame(cosines, columns=list(references)).assign(truncated=truncated.any(axis=1))

    def _count_tokens(self, texts: list[str]) -> list[int]:
        tokenizer = self.model.tokenizer  # a static model's is a bare one
        rows = tokenizer(texts, verbose=False)["input_ids"] if callable(tokenizer) else tokenizer.encode_batch(texts)
        return [len(ids) for ids in rows]

    def _encode(self, texts: list[str]) -> Float[Tensor, "text width"]:
        options = {"normalize_embeddings": True, "convert_to_tensor": True, "show_progress_bar": False}
        return self.model.encode(texts, prompt="", batch_size=len(texts), **options).cpu()


def require_independent(embedder: str, encoder: str) -> None:
    if Path(embedder).name == Path(encoder).name:
        raise ParascopeError(
            f"{embedder} is both the autoencoder's encoder and the scoring embedder, which would flatter the probe. "
            "Change --encoder or --embedder."
        )
