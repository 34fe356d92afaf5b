"""Models of real shapes with random weights, for timing on a machine that can download nothing."""

import json
import tempfile
from itertools import islice
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from parascope_tl.data.writing_prompts import builtin_prompts
from parascope_tl.oracle.sources import generated_passages
from parascope_tl.oracle.tasks import wording

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
SHAPES = {
    "tiny": ("LlamaConfig", (4096, 64, 128, 14, 4, 2, 16)),
    "smollm2-135m": ("LlamaConfig", (49152, 576, 1536, 30, 9, 3, 64)),
    "smollm2-1.7b": ("LlamaConfig", (49152, 2048, 8192, 24, 32, 32, 64)),
    "llama-3.2-3b": ("LlamaConfig", (128256, 3072, 8192, 28, 24, 8, 128)),
    "qwen3-1.7b": ("Qwen3Config", (151936, 2048, 6144, 28, 16, 8, 128)),
    "qwen3-4b": ("Qwen3Config", (151936, 2560, 9728, 36, 32, 8, 128)),
    "qwen3.5-0.8b": ("Qwen3_5TextConfig", (248320, 1024, 3584, 24, 8, 2, 256)),
}
# One token in this many ends a paragraph, which is the mean length of SmolLM2's.
_PARAGRAPH_TOKENS = 57
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def random_model(shape: str, device: torch.device, dtype: torch.dtype, seed: int) -> tuple[Any, Any, str]:
    """The model, its tokenizer, and a folder with the configuration of both."""
    kind, sizes = SHAPES[shape]
    options = {"max_position_embeddings": 8192, "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 1}
    options |= {"linear_num_value_heads": 16} if shape == "qwen3.5-0.8b" else {}
    config = getattr(transformers, kind)(**dict(zip(_SIZES + _HEADS, sizes, strict=True)), **options)
    torch.manual_seed(seed)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.config.architectures = [type(model).__name__]
    tokenizer, folder = _tokenizer(config.vocab_size), tempfile.mkdtemp()
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer, folder


def _tokenizer(size: int) -> Any:
    """It knows the built-in texts' words. The rest of its tokens are made-up ones, which only get written."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [
        *builtin_prompts(300),
        *islice(generated_passages(), 100),
        str(wording()),
        *["Layer: 1\n ? ? \nYes\nNo"] * 99,
    ]
    special, alphabet = ["<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=3000, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(texts, trainer)
    state = json.loads(core.to_str())
    vocabulary = state["model"]["vocab"]
    vocabulary |= {f"Ġw{n}" + ".ĊĊ" * (n % _PARAGRAPH_TOKENS == 0): n for n in range(len(vocabulary), size)}
    ends = {"bos_token": special[0], "eos_token": special[1], "pad_token": special[1]}
    core = Tokenizer.from_str(json.dumps(state))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **ends)
