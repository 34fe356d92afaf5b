"""SONAR, the paper's autoencoder. Its weights are licensed CC-BY-NC, for non-commercial use only."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import ParascopeError, loading
from ..hardware import pick_device
from ..scoring.cosine import Embeddings
from ..text.sampling import Sampling, shows_sampling
from .autoencoder import Autoencoder
from .base import DecodingOptions

_ENCODER, _DECODER = "text_sonar_basic_encoder", "text_sonar_basic_decoder"
_BATCH, _BEAM = 32, 5


def _pipelines() -> Any:
    try:
        import soundfile  # noqa: F401  (supplies libsndfile, without which fairseq2 does not import)
        from sonar.inference_pipelines import text
    except ImportError as error:
        raise ParascopeError(
            "SONAR is not installed. In a clone of parascope-tl, and best in a new environment because it pins "
            "torch 2.6, run: pip install '.[sonar]'. Its weights are for non-commercial use only (CC-BY-NC)."
        ) from error
    return text


class SonarEncoder:
    def __init__(self, pipeline: Any, name: str, language: str) -> None:
        self.name, self._pipeline, self._language = f"{name} ({language})", pipeline, language

    @property
    def cache_key(self) -> str:
        return self.name

    def embed(self, texts: Sequence[str]) -> Embeddings:
        if isinstance(texts, str) or not len(texts):  # the pipeline would open a bare string as a file
            raise ParascopeError("There is no list of texts to embed. Pass a list with at least one.")
        tokenise = self._pipeline.tokenizer.create_encoder(lang=self._language)
        limit = self._pipeline.model.encoder_frontend.pos_encoder.max_seq_len
        vectors = self._pipeline.predict(list(texts), source_lang=self._language, batch_size=_BATCH)
        # A clone, because the pipeline's inference tensors cannot be trained on.
        return Embeddings(vectors.float().cpu().clone(), torch.tensor([len(tokenise(text)) > limit for text in texts]))


class Sonar(Autoencoder):
    """The paper's autoencoder, from `Sonar.load`. It decodes by beam search, so a row's samples are all the same.

    Args:
        to_vector: SONAR's pipeline from text to embedding.
        to_text: Its pipeline from embedding to text.
        name: What stored results know the encoder by.
        language: SONAR's code for the language of the texts.
    """

    def __init__(self, to_vector: Any, to_text: Any, name: str = "SONAR", language: str = "eng_Latn") -> None:
        self.encoder = SonarEncoder(to_vector, name, language)
        self._to_text, self._language = to_text, language

    @property
    def identity(self) -> Any:
        return self.encoder.name

    @classmethod
    def load(
        cls,
        device: str | torch.device | None = None,
        language: str = "eng_Latn",
        *,
        encoder: Any = _ENCODER,
        decoder: Any = _DECODER,
        tokenizer: Any = _ENCODER,
    ) -> Self:
        """Load SONAR, whose released weights are for non-commercial use only.

        Args:
            device: By default the fastest present.
            language: SONAR's code for the language of the texts.
            encoder: A card name or a model, if not the released one.
            decoder: The same for the decoder.
            tokenizer: The same for the tokenizer.
        """
        pipelines, device = _pipelines(), pick_device(device)
        # fairseq2's download errors share no narrower base class with the others.
        with loading("autoencoder", "SONAR", "Check the connection and the free disk space, and retry.", (Exception,)):
            to_vector = pipelines.TextToEmbeddingModelPipeline(encoder, tokenizer, device=device)
            to_text = pipelines.EmbeddingToTextModelPipeline(decoder, tokenizer, device=device)
        return cls(to_vector, to_text, encoder if isinstance(encoder, str) else "custom SONAR", language)

    @shows_sampling()
    def decode(self, embeddings: Float[Tensor, "row width"], **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        sampling = Sampling.of(**settings)
        texts = self._to_text.predict(
            embeddings.to(next(self._to_text.parameters())),
            target_lang=self._language,
            batch_size=_BATCH,
            progress_bar=sampling.progress,
            beam_size=_BEAM,
            max_gen_len=(0, sampling.max_tokens),
        )
        return [[text] * sampling.samples for text in texts]
