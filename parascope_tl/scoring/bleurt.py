"""BLEURT-20, which is a RemBERT regressor under other parameter names."""

from collections.abc import Sequence

import pandas as pd
import sentencepiece
import torch
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import RemBertConfig, RemBertForSequenceClassification
from transformers.utils import cached_file

from ..defaults import BLEURT
from ..errors import ParascopeError, loading
from ..hardware import bar_options, length_groups, pick_device

_LONGEST = 512
_RENAMES = {
    r"^bleurt\.encoder\.embedding_projection": "rembert.encoder.embedding_hidden_mapping_in",
    r"^bleurt\.": "rembert.",
}


class Bleurt:
    """BLEURT-20, a learned score of how well a text matches a reference.

    Args:
        name: A Hugging Face name or a folder.
        device: Where it runs. By default that is the fastest device present.
    """

    def __init__(self, name: str = BLEURT, device: str | torch.device | None = None) -> None:
        self.device = pick_device(device)
        with loading("BLEURT model", name):
            stored = RemBertConfig.get_config_dict(name)[0]
            stored.pop("model_type", None)
            config = RemBertConfig(**stored | {"input_embedding_size": stored.get("embedding_size")})
            model, report = RemBertForSequenceClassification.from_pretrained(
                name, config=config, key_mapping=_RENAMES, output_loading_info=True, dtype=torch.float32
            )
            self._pieces = sentencepiece.SentencePieceProcessor(model_file=cached_file(name, "spm.model"))
        if report["missing_keys"]:
            raise ParascopeError(f"{name} lacks {min(report['missing_keys'])}. Use a checkpoint laid out as {BLEURT}.")
        self.model = model.to(self.device).eval()

    @torch.no_grad()
    def score(self, references: Sequence[str], candidates: Sequence[str]) -> pd.DataFrame:
        """Score each candidate against its reference.

        Args:
            references: The true texts.
            candidates: A guess for each.

        Returns:
            The columns `bleurt`, and `bleurt_truncated` if the pair had to be cut to 512 tokens.
        """
        pairs = [self._encode(*pair) for pair in zip(references, candidates, strict=True)]
        scores = torch.empty(len(pairs), dtype=torch.float64)
        groups = length_groups([len(tokens) for tokens, _, _ in pairs], self.device)
        for group in tqdm(groups, desc="BLEURT", unit="batch", **bar_options(True)):
            tokens, segments = (
                pad_sequence([torch.tensor(pairs[row][part]) for row in group], True, -1).to(self.device)
                for part in (0, 1)
            )
            output = self.model(tokens.clamp(min=0), attention_mask=tokens >= 0, token_type_ids=segments.clamp(min=0))
            scores[group] = output.logits[:, 0].cpu().double()
        return pd.DataFrame({"bleurt": scores.numpy(), "bleurt_truncated": [cut for _, _, cut in pairs]})

    def _encode(self, reference: str, candidate: str) -> tuple[list[int], list[int], bool]:
        first, second = self._pieces.encode([reference, candidate])
        excess = len(first) + len(second) + 3 - _LONGEST
        for _ in range(excess):
            max(second, first, key=len).pop()
        start, separator = self._pieces.piece_to_id(["[CLS]", "[SEP]"])
        tokens = [start, *first, separator, *second, separator]
        return tokens, [0] * (len(first) + 2) + [1] * (len(second) + 1), excess > 0
