"""`Scope`: a TransformerLens model that writes, reads and captures in batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import einops
import torch
from torch import nn
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer

from . import processes
from .defaults import DOCUMENT_TOKENS, MODEL
from .engine import backends as model_classes
from .engine.batch import Observer
from .engine.capture import capture, require_finite
from .engine.engine import Runner
from .engine.kernels import fast_kernels as fast_kernels
from .engine.likelihood import answer_log_probs
from .engine.recording import BoundaryRecorder
from .engine.scheduler import Loop
from .errors import ParascopeError, loading, require_positive
from .hardware import pick_device, pick_dtype
from .hooks import inputs as checked
from .hooks.activations import Activations, Row
from .hooks.attaching import Hook
from .hooks.hook_points import HookPoints, Layers, Sites
from .hooks.identity import OPAQUE, ModelIdentity, identify
from .hooks.inputs import Inputs
from .hooks.positions import At, EachToken, has_key_axis
from .text.boundaries import BoundaryRule, as_rule
from .text.codec import Codec
from .text.documents import Document, find_paragraphs
from .text.sampling import Generation, Sampling


class Scope:
    """Wraps a TransformerBridge or a HookedTransformer, which stays usable as `scope.model`.

    TransformerLens alters its tokenizer, so an untouched one is loaded from the same place. Pass `tokenizer`
    to use your own. `boundary` is the rule that cuts texts into paragraphs.
    """

    def __init__(self, model: Any, *, tokenizer: Any = None, boundary: str | BoundaryRule = "paragraph") -> None:
        backend = model_classes.wrap(model, tokenizer)
        self.model = backend.model
        self.boundary = as_rule(boundary)
        self.tokenizer = backend.tokenizer
        self.codec = Codec(self.tokenizer, backend.generation_config.bos_token_id)
        self.runner = Runner(backend)
        self.model.eval()
        backend.root.eval()

    @classmethod
    def load(
        cls,
        name: str | Path = MODEL,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        boundary: str | BoundaryRule = "paragraph",
        device_map: str | dict[str, str | int] | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        """Boot a bridge on the unprocessed weights of a hub model or a folder. `device_map` splits it."""
        name, device, rule = str(name), pick_device(device), as_rule(boundary)
        dtype = pick_dtype(device, dtype)
        source = {"revision": revision, "trust_remote_code": trust_remote_code}
        with loading("model", name):
            tokenizer = AutoTokenizer.from_pretrained(name, **source)
            placement: dict[str, Any] = {"device_map": device_map} if device_map else {"device": device}
            model = TransformerBridge.boot_transformers(name, dtype=dtype, **placement, **source)
        return cls(model, tokenizer=tokenizer, boundary=rule)

    @property
    def n_layers(self) -> int:
        return self.model.cfg.n_layers

    @property
    def dtype(self) -> torch.dtype:
        return next(self.runner.backend.root.parameters()).dtype

    @property
    def device(self) -> torch.device:
        return self.runner.device

    @property
    def hook_points(self) -> HookPoints:
        return self.runner.points

    @property
    def eos_tokens(self) -> frozenset[int]:
        return self.runner.backend.eos_tokens()

    @property
    def token_embeddings(self) -> torch.Tensor:
        return self.runner.backend.root.get_input_embeddings().weight

    def to_tokens(self, inputs: Inputs, new_tokens: int = 0) -> list[list[int]]:
        return checked.token_lists(checked.as_list(inputs), self.codec, self.model.cfg, new_tokens)

    def log_probs(
        self, prompts: Inputs, answers: Sequence[list[int]], *, hooks: Sequence[Hook] = (), gradients: bool = False
    ) -> torch.Tensor:
        tokens = self.to_tokens(prompts)
        self.to_tokens([[*prompt, *answer] for prompt, answer in zip(tokens, answers, strict=True)])
        return answer_log_probs(self.runner, tokens, answers, hooks, None, gradients)

    @property
    def identity(self) -> ModelIdentity:
        """The model's weights and type, and the hooks now on it."""
        return self.identify()

    def identify(self, hooks: Sequence[Hook] = (), *, reread: bool = False) -> ModelIdentity:
        """The identity under further hooks, or after a fresh read of the weights.

        Args:
            hooks: Hooks that count besides those now on the model.
            reread: Read every weight again, which also finds a few elements that were changed through `.data`.
        """
        hooks = list(hooks) if isinstance(hooks, Sequence) else [hooks]
        return identify(self.runner.backend.base_model, [*[], *hooks], reread=reread)

    @property
    def cache_key(self) -> Any:
        """All of this Scope that a stored result depends on. Under an opaque hook, no stored result has this key."""
        identity = self.identify(reread=True)
        edits = object() if identity.edits == OPAQUE else identity.edits
        return [identity.checksum, edits, self.boundary, self.tokenizer.chat_template, sorted(self.eos_tokens)]

    def sites(self, sites: Sites = None, layers: Layers = None) -> list[str]:
        """Hook names by name, pattern ('blocks.*.hook_mlp_out') or name within a block ('attn.hook_z').

        With no `sites`, the residual stream: the embedding, then the state after each layer.
        """
        return self.runner.points.select(sites, layers)

    @contextmanager
    def hooks(self, *hooks: Hook) -> Iterator[Self]:
        """Apply interventions and plain (name, function) hooks, in order, to every call inside the block."""
        with self.runner.hooked(hooks):
            yield self

    @contextmanager
    def hook_point(self, name: str, after: nn.Module) -> Iterator[Self]:
        """Inside the block, `name` is a site: the output of this module of the model, or the first of several."""
        with self.runner.own_point(name, after):
            yield self

    def generate(
        self, prompts: Inputs, *, hooks: Sequence[Hook] = (), alike: Sequence[int] | None = None, **settings: Any
    ) -> list[Generation]:
        """Continue texts or token lists as they are. `settings` are the fields of `Sampling`.

        Prompts with the same number in `alike` must get the same edits, and then share an edited start.
        """
        with self.loop(checked.as_list(prompts), Sampling.of(**settings), hooks, alike=alike) as loop:
            return loop.finish()

    def write(
        self, prompts: str | Sequence[str], *, chat: bool = True, hooks: Sequence[Hook] = (), **settings: Any
    ) -> list[Document]:
        """Answer prompts through the chat template or, with `chat=False`, continue them."""
        return self._write(prompts, chat, hooks, settings)

    def write_and_capture(
        self,
        prompts: str | Sequence[str],
        sites: Sites = None,
        *,
        layers: Layers = None,
        chat: bool = True,
        **settings: Any,
    ) -> tuple[list[Document], Activations]:
        """`write` and `capture` in one pass. A document with no text has no rows."""
        names = self.sites(sites, layers)
        if settings.get("samples", 1) != 1 or "hooks" in settings or any(map(has_key_axis, names)):
            raise ParascopeError("For several samples, hooks or attention patterns, call write and then capture.")
        recorder = BoundaryRecorder(names, self.boundary)
        # Several processes share the writing, and then every boundary is captured as a late one.
        documents = self._write(prompts, chat, (), settings, recorder if processes.count() == 1 else None)
        rows = [row for index, own in enumerate(documents) for row in checked.boundary_rows(index, own)]
        keys = [(row.document, row.position + 1 - documents[row.document].prompt_length) for row in rows]
        # A paragraph that opens with a character split over tokens is recognised too late to be recorded.
        late = [(key, row) for key, row in zip(keys, rows, strict=True) if key not in recorder.kept]
        if late:
            again = self.capture([documents[r.document] for _, r in late], names, at=[[r.position] for _, r in late])
            recorder.kept |= {key: {name: again[name][n, 0] for name in names} for n, (key, _) in enumerate(late)}
        vectors = {
            name: require_finite(name, torch.stack([recorder.kept[key][name] for key in keys]))
            for name in (names if rows else [])
        }
        return documents, self._activations(vectors, rows, documents)

    def read(self, prompt: str, text: str, *, chat: bool = True) -> Document:
        """The Document in which the model answered `prompt` with `text`."""
        start = self.prompt_tokens(prompt, chat)
        document = self.document(prompt, start, self.codec.encode_after(start, text), None)
        if not document.paragraphs:
            raise ParascopeError("The text is blank, so it has no boundary. Pass at least one paragraph.")
        checked.token_lists([document], self.codec, self.model.cfg)
        return document

    def capture(
        self,
        inputs: Inputs,
        sites: Sites = None,
        *,
        at: At | EachToken | None = None,
        layers: Layers = None,
        hooks: Sequence[Hook] = (),
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Activations:
        """One row per boundary of each Document or, with `at`, one row per input. Hooks act first."""
        require_positive(batch_size=batch_size)
        items, names = checked.as_list(inputs), self.sites(sites, layers)
        tokens = checked.token_lists(items, self.codec, self.model.cfg)
        rows = checked.rows_to_capture(items, tokens, at)
        wanted: list[list[int]] = [[] for _ in items]
        for row in rows:
            wanted[row.document] += row.positions
        vectors = capture(self.runner, tokens, wanted, names, hooks, batch_size, progress)
        return self._activations(vectors, rows, items, hooks)

    def loop(
        self,
        prompts: Sequence[Any],
        settings: Sampling,
        hooks: Sequence[Hook] = (),
        observer: Observer | None = None,
        alike: Sequence[int] | None = None,
    ) -> Loop:
        """A generation that has not started, for callers that observe or pause it."""
        tokens = checked.token_lists(prompts, self.codec, self.model.cfg, settings.max_tokens)
        if alike is not None and len(alike) != len(tokens):
            raise ParascopeError(f"`alike` has {len(alike)} numbers for {len(tokens)} prompts. Give one each.")
        return Loop(self.runner, self.codec, [list(own) for own in tokens], settings, hooks, observer, alike)

    def writing(self, starts: Sequence[Sequence[int]], **settings: Any) -> Sampling:
        """The settings for documents, which by default are as long as the context allows, up to a limit."""
        room = max(1, self.model.cfg.n_ctx - max(map(len, starts)))
        settings.setdefault("max_tokens", min(DOCUMENT_TOKENS, room))
        return Sampling.of(**settings)

    def _write(
        self,
        prompts: str | Sequence[str],
        chat: bool,
        hooks: Sequence[Hook],
        settings: dict[str, Any],
        observer: Observer | None = None,
    ) -> list[Document]:
        texts = checked.as_list(prompts)
        starts = [self.prompt_tokens(prompt, chat) for prompt in texts]
        chosen = self.writing(starts, **settings)
        with self.loop(starts, chosen, hooks, observer) as loop:
            replies = loop.finish()
        return [
            self.document(texts[index // chosen.samples], starts[index // chosen.samples], own.tokens, own.finish)
            for index, own in enumerate(replies)
        ]

    def prompt_tokens(self, prompt: str, chat: bool = True) -> list[int]:
        """The ids that `write` and `read` put before the text."""
        if not isinstance(prompt, str) or (chat and not prompt.strip()):
            raise ParascopeError(f"The prompt {prompt!r:.60} is empty or not text. Pass the user's message.")
        return self.codec.encode_chat(prompt) if chat else self.codec.encode(prompt) or [self.codec.start]

    def document(self, prompt: str, start: list[int], reply: list[int], finish: str | None) -> Document:
        """From the ids of the templated prompt and of the reply."""
        ending = reply[-1:] if finish == "eos" else []
        pieces = self.codec.pieces(reply[: len(reply) - len(ending)], start)
        every_piece = self.codec.pieces(start) + pieces + self.codec.pieces(ending)
        paragraphs = find_paragraphs(pieces, self.boundary, len(start))
        return Document(prompt, "".join(pieces), start + reply, every_piece, len(start), paragraphs, finish)

    def _activations(
        self, vectors: dict[str, torch.Tensor], rows: list[Row], items: Sequence[Any], hooks: Sequence[Hook] = ()
    ) -> Activations:
        tensors = {
            site: einops.rearrange(flat, "(row position) ... -> row position ...", row=len(rows))
            for site, flat in vectors.items()
        }
        documents = {index: item for index, item in enumerate(items) if isinstance(item, Document)}
        return Activations(tensors, rows, self.identify(hooks), documents)

    def __repr__(self) -> str:
        return f"Scope({self.model.cfg.model_name}, {self.n_layers} layers, {self.dtype} on {self.runner.device})"
