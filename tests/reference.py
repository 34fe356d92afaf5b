"""The reference: plain transformers in float32, one row at a time, with PyTorch hooks and no cache."""

from contextlib import ExitStack

import torch
import transformers as hf

import parascope_tl as pt


class Reference:
    def __init__(self, folder):
        self.model = hf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
        self.tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        body = self.model.get_decoder()
        self.blocks = next(module for module in body.modules() if isinstance(module, torch.nn.ModuleList))

    def _locate(self, site):
        _, layer, kind = site.split(".", 2)
        block = self.blocks[int(layer)]
        if kind in ("hook_resid_pre", "hook_resid_post"):
            return block, "in" if kind.endswith("pre") else "out"
        attention = next(getattr(block, n) for n in ("self_attn", "attn", "attention") if hasattr(block, n))
        sandwiched = hasattr(block, "post_feedforward_layernorm")
        out = next(getattr(attention, n) for n in ("o_proj", "c_proj", "dense") if hasattr(attention, n))
        return {
            "hook_attn_out": (block.post_attention_layernorm if sandwiched else attention, "out"),
            "hook_mlp_out": (block.post_feedforward_layernorm if sandwiched else block.mlp, "out"),
            "attn.hook_z": (out, "in"),
        }[kind]

    def _hook(self, site, function):
        module, side = self._locate(site)
        if side == "in":
            return module.register_forward_pre_hook(lambda _, args: (function(args[0]), *args[1:]))
        return module.register_forward_hook(
            lambda _, __, out: (function(out[0]), *out[1:]) if isinstance(out, tuple) else function(out)
        )

    def run(self, tokens, edits=(), read=(), grad=False, biases=()):
        """Logits and the `read` sites. An edit is (site, position, function of that position's vector).

        A bias is (position, what later tokens' attention scores for it gain).
        """
        seen = {}

        def editor(position, function):
            def edit(state):
                state = state.clone()
                if position < state.shape[1]:
                    state[0, position] = function(state[0, position].clone())
                return state

            return edit

        with torch.set_grad_enabled(grad), ExitStack() as stack:
            for site, position, function in edits:
                stack.enter_context(self._hook(site, editor(position, function)))
            for site in read:
                stack.enter_context(self._hook(site, lambda state, site=site: seen.setdefault(site, state)))
            logits = self.model(
                torch.tensor([tokens]), attention_mask=self._mask(len(tokens), biases), use_cache=False
            ).logits[0]
        return logits, {site: state[0] for site, state in seen.items()}

    def text_after(self, prompt, tokens):
        """A random model's invalid bytes can spoil the end of the prompt, and then the tokens are read alone."""
        before, whole = self.tokenizer.decode(prompt), self.tokenizer.decode(prompt + tokens)
        return whole.removeprefix(before) if whole.startswith(before) else self.tokenizer.decode(tokens)

    def _mask(self, length, biases):
        if not biases:
            return None
        full = torch.full((1, 1, length, length), -1e30).triu(1)
        for position, bias in biases:
            full[..., position + 1 :, position : position + 1] += bias
        if not (window := getattr(self.model.config, "sliding_window", None)):
            return full
        return {"full_attention": full, "sliding_attention": full + torch.full_like(full, -1e30).tril(-window)}

    def greedy(self, tokens, count, edits=(), biases=()):
        tokens = list(tokens)
        for _ in range(count):
            tokens.append(int(self.run(tokens, edits, biases=biases)[0][-1].argmax()))
        return tokens[-count:]


def slow(scope):
    """The same model on the reference route."""
    return pt.Scope(scope.model, tokenizer=scope.tokenizer, boundary=scope.boundary, fast=False)


def random_tokens(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(4, 256, (length,), generator=generator).tolist() for length in lengths]


def vectors(*shape, seed=0):
    return 3 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=3e-4)


def script(scope, *texts):
    """A hook that makes row i write texts[i] and then an EOS, and go on with an 'x' if it is not stopped."""
    end = [scope.tokenizer.eos_token_id, *scope.codec.encode_after([5], "x") * 600]
    plans = [(scope.codec.encode_after([5], text) if isinstance(text, str) else text) + end for text in texts]
    steps = iter(zip(*plans, strict=False))

    def force(module, args, logits):
        return torch.nn.functional.one_hot(torch.tensor(next(steps))[:, None], logits.shape[-1]) * 100.0

    return scope.model.unembed.register_forward_hook(force)


class Fixed(pt.Decoder):
    """A user's decoder that always gives the same guesses."""

    name = "fixed"

    def __init__(self, guesses=(), sites=()):
        self.guesses, self.sites = guesses, sites

    def guess(self, acts, **settings):
        return self.guesses
