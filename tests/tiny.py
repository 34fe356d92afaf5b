"""Tiny random models of real architectures, saved in the hub's file layout."""

import copy
import json

import torch
import transformers as hf
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SPECIAL = ["<eos>", "<bos>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRAINING_TEXT = [
    "The tide rises twice a day.\n\nThe moon pulls the sea.\n\n**Trucks**\n\nThey are loud.",
    "Write about the sea, then about trucks.\n\n",
    "\n\n",
]
# Llama 3 and Qwen let punctuation take the newlines that follow it.
MERGING_SPLIT = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def make_tokenizer(style="split", adds_bos=False):
    """A tokenizer whose blank line is 'split' (GPT-2), 'merged' (Llama 3) or 'whole' (Gemma).

    A 'spaced' one (Llama 2) also puts a space before every text, and takes it off again in decoding.
    """
    core = Tokenizer(models.BPE(byte_fallback=style in ("whole", "spaced")))
    if style in ("whole", "spaced"):
        is_spaced = style == "spaced"
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex("\n+"), "isolated"),
                pre_tokenizers.Metaspace(prepend_scheme="first" if is_spaced else "never"),
            ]
        )
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * is_spaced)
        core.train_from_iterator(TRAINING_TEXT, trainers.BpeTrainer(vocab_size=100, show_progress=False))
        core = _with_byte_tokens(core)
    else:
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style == "split")
        split = [pre_tokenizers.Split(Regex(MERGING_SPLIT), "isolated")] if style == "merged" else []
        core.pre_tokenizer = pre_tokenizers.Sequence([*split, byte_level])
        core.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=330, initial_alphabet=byte_level.alphabet(), special_tokens=SPECIAL, show_progress=False
        )
        core.train_from_iterator(TRAINING_TEXT, trainer)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", pad_token="<eos>", bos_token="<bos>"
    )
    tokenizer.chat_template = ("<bos>" if adds_bos else "") + CHAT_TEMPLATE
    return tokenizer


def _with_byte_tokens(core):
    state = json.loads(core.to_str())
    names = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *state["model"]["vocab"]]
    state["model"]["vocab"] = {name: index for index, name in enumerate(names)}
    core = Tokenizer.from_str(json.dumps(state))
    core.add_special_tokens(SPECIAL)
    return core


GROUPED = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}
WINDOWED = {**GROUPED, "sliding_window": 4, "query_pre_attn_scalar": 8}
ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]
FAMILIES = {
    "llama": (hf.LlamaConfig, GROUPED, ("merged", True)),
    "qwen3": (hf.Qwen3Config, GROUPED, ("merged", False)),
    "gemma2": (hf.Gemma2Config, {**WINDOWED, "attn_logit_softcapping": 2.0}, ("whole", True)),
    "gemma3": (hf.Gemma3TextConfig, {**WINDOWED, "layer_types": ALTERNATING}, ("whole", True)),
    "llama2": (hf.LlamaConfig, GROUPED, ("spaced", True)),
    "gpt2": (hf.GPT2Config, {}, ("split", False)),
    "neox": (hf.GPTNeoXConfig, {"intermediate_size": 48}, ("split", False)),
}


EXPERTS = {**GROUPED, "num_experts_per_tok": 2}
WINDOW = {**GROUPED, "sliding_window": 4}
DELTA_NET = {
    **GROUPED,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
SHARED_EXPERT = {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
GEMMA4 = {
    **WINDOW,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 400,
}
SEES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3], "long_factor": [1.5, 4, 16, 40.0]}
# The other architectures, which the table of families is made from. A pair is a text model and its vision tower.
MORE_FAMILIES = {
    "mistral": (hf.MistralConfig, WINDOW),
    "qwen2": (hf.Qwen2Config, GROUPED),
    "smollm3": (hf.SmolLM3Config, {**GROUPED, "no_rope_layer_interval": 2}),
    "olmo2": (hf.Olmo2Config, GROUPED),
    "granite": (hf.GraniteConfig, {**GROUPED, "residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "cohere": (hf.CohereConfig, GROUPED),
    "phi": (hf.PhiConfig, {"intermediate_size": 48}),
    "phi3": (hf.Phi3Config, {"intermediate_size": 48}),
    "opt": (hf.OPTConfig, {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}),
    "bloom": (hf.BloomConfig, {}),
    "gptj": (hf.GPTJConfig, {"rotary_dim": 4}),
    "mixtral": (hf.MixtralConfig, {**EXPERTS, "num_local_experts": 4}),
    "qwen3_moe": (hf.Qwen3MoeConfig, {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 16}),
    "gpt_oss": (hf.GptOssConfig, {**EXPERTS, "num_local_experts": 4, "sliding_window": 4}),
    "deepseek_v3": (
        hf.DeepseekV3Config,
        {"intermediate_size": 48, "num_key_value_heads": 4, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, **LATENT},
    ),
    "gemma4": (hf.Gemma4TextConfig, GEMMA4),
    "qwen3_5": (hf.Qwen3_5TextConfig, DELTA_NET),
    "qwen3_5_moe": (hf.Qwen3_5MoeTextConfig, DELTA_NET | SHARED_EXPERT | {"head_dim": 16}),
    "lfm2": (hf.Lfm2Config, {"num_key_value_heads": 2, "intermediate_size": 48, "full_attn_idxs": [1]}),
    "falcon_h1": (
        hf.FalconH1Config,
        GROUPED | {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
    ),
    "jamba": (
        hf.JambaConfig,
        {"num_key_value_heads": 2, "intermediate_size": 48, "num_experts": 4, "mamba_d_state": 4}
        | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    ),
    "mamba": (hf.MambaConfig, {"state_size": 4}),
    "gemma3_multimodal": ((hf.Gemma3Config, hf.Gemma3TextConfig), FAMILIES["gemma3"][1], SEES | {"image_size": 64}),
    "gemma4_multimodal": (
        (hf.Gemma4Config, hf.Gemma4TextConfig),
        GEMMA4 | {"pad_token_id": 0},
        SEES | {"num_key_value_heads": 2, "head_dim": 8},
    ),
    "qwen3_5_multimodal": (
        (hf.Qwen3_5Config, hf.Qwen3_5TextConfig),
        DELTA_NET,
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    ),
}
ODD_ONES = {
    "longrope": (
        hf.Phi3Config,
        {"intermediate_size": 48, "original_max_position_embeddings": 16, "rope_parameters": LONG_ROPE},
    )
}


def save_model(family, folder, seed=0, context=512, placeholder=False, dtype=torch.float32):
    config_class, options, *more = (FAMILIES | MORE_FAMILIES | ODD_ONES)[family]
    tokenizer = make_tokenizer(*(more[0] if family in FAMILIES else ("merged", True)))
    if placeholder:
        tokenizer.add_tokens([AddedToken(word, normalized=False) for word in (" ?", "Yes", "No")])
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": context, "initializer_range": 0.2}
    options = sizes | {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None} | copy.deepcopy(options)
    torch.manual_seed(seed)
    if isinstance(config_class, tuple):
        config = config_class[0](text_config=config_class[1](**options), vision_config=dict(more[0]))
        model = hf.AutoModelForImageTextToText.from_config(config)
    else:
        model = hf.AutoModelForCausalLM.from_config(config_class(**options))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:  # norms start as the identity, which would hide a misplaced one
            parameter.data += 0.3 * torch.randn_like(parameter)
        elif name.endswith(("gate.weight", "router.weight")):  # routers can start at zero, where all experts tie
            parameter.data.normal_()
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def load_hooked(family, folder, process=False):
    """The saved model as a HookedTransformer, whose own loader knows only published sizes."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained import weight_conversions

    plain = hf.AutoModelForCausalLM.from_pretrained(folder)
    rotary = {"positional_embedding_type": "rotary", "rotary_dim": 8, "rotary_base": 10000}
    llama = rotary | {
        "normalization_type": "RMS",
        "final_rms": True,
        "gated_mlp": True,
        "n_key_value_heads": 2,
        "act_fn": "silu",
        "eps": 1e-6,
    }
    gemma = llama | {
        "act_fn": "gelu_pytorch_tanh",
        "use_normalization_before_and_after": True,
        "use_local_attn": True,
        "window_size": 4,
        "attn_types": ["local", "global", "local"],
    }
    converter, options = {
        "llama": ("llama", llama),
        "llama2": ("llama", llama),
        "qwen3": ("qwen3", llama | {"use_qk_norm": True}),
        "gemma2": ("gemma", gemma | {"attn_scores_soft_cap": 2.0, "output_logits_soft_cap": 30.0}),
        "gemma3": ("gemma", gemma | {"use_qk_norm": True, "rotary_base": 1000000, "rotary_base_local": 10000}),
        "gpt2": ("gpt2", {"act_fn": "gelu_new", "d_mlp": 128}),
        "neox": ("neox", rotary | {"rotary_dim": 2, "act_fn": "gelu", "parallel_attn_mlp": True}),
    }[family]
    sizes = {"n_layers": 3, "d_model": 32, "d_head": 8, "n_heads": 4, "d_mlp": 48, "n_ctx": 512}
    config = HookedTransformerConfig(
        **sizes | options,
        d_vocab=plain.config.vocab_size,
        model_name=folder,
        original_architecture=type(plain).__name__,
        device="cpu",
    )
    model = HookedTransformer(config, hf.AutoTokenizer.from_pretrained(folder))
    weights = getattr(weight_conversions, f"convert_{converter}_weights")(plain, config)
    steps = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
    model.load_and_process_state_dict(weights, **dict.fromkeys(steps, process))
    return model


def save_embedder(folder, seed=0):
    """A sentence-transformers model that reads at most 64 tokens."""
    from sentence_transformers import SentenceTransformer

    tokenizer = make_tokenizer(adds_bos=True)
    tokenizer.chat_template, tokenizer.model_max_length = None, 64
    torch.manual_seed(seed)
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    hf.BertModel(hf.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder / "bert")
    tokenizer.save_pretrained(folder / "bert")
    SentenceTransformer(str(folder / "bert"), device="cpu").save(str(folder / "model"), create_model_card=False)
    return str(folder / "model")


STORIES = {
    "sea": ("The tide rises.", "The moon pulls."),
    "trucks": ("Trucks are loud!", "They go 99 km"),
    "tea": ("Hot, green?", "A cup a day"),
}
