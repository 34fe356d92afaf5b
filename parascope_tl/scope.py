"""`Scope`: a model that writes, reads and captures in batches. It is the one door to the engine."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn

from . import processes
from .defaults import DATE, DOCUMENT_TOKENS, MODEL
from .engine import likelihood, loading
from .engine.backends import AdapterBackend, is_lens_model
from .engine.capture import BoundaryRecorder, capture
from .engine.engine import Call, Engine, engine_of
from .engine.kernels import fast_kernels as fast_kernels  # for the sentence embedders, which have no Scope
from .engine.route import Fast as Fast
from .engine.scheduler import Scheduler
from .errors import ParascopeError, require_positive
from .hardware import pick_device
from .hooks import inputs as given
from .hooks.activations import Activations, Row
from .hooks.hook_points import HookPoints, Layers, Sites
from .hooks.identity import OPAQUE, ModelIdentity, identify, watch
from .hooks.inputs import Inputs
from .hooks.interventions import Guidance, Hook
from .hooks.positions import At, Sequences, has_key_axis
from .text import documents
from .text.boundaries import BoundaryRule, as_rule, may_become_marker
from .text.codec import Codec, Prompt, as_messages, is_conversation
from .text.documents import Document
from .text.sampling import Generation, Sampling, SamplingOptions, shows_sampling


class Scope:
    """A model that writes, reads and captures in batches. It stays usable as `scope.model`.

    Args:
        model: A TransformerBridge or HookedTransformer. A transformers or PEFT model is left as it is, and gets a
            bridge that shares its weights.
        tokenizer: By default an untouched one is loaded from the model's place, since TransformerLens alters its own.
        boundary: The rule that cuts replies into units: "paragraph", "sentence" or a `BoundaryRule`.
        fast: False takes the reference route: the model as it is, with nothing shared, patched or copied. "max" also
            generates under CUDA graphs or, on a CPU in bfloat16, from a second, repacked copy of the weights.
        thinking: Whether a thinking model reasons before it answers, unless a call says otherwise.
        date: What a chat template prints as today's date, as in "2026-01-01".
    """

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        boundary: str | BoundaryRule = "paragraph",
        fast: Fast = True,
        thinking: bool = False,
        date: str = DATE,
    ) -> None:
        if fast not in (True, False, "max"):
            raise ParascopeError(f'fast must be True, False or "max", not {fast!r}.')
        self.boundary, self.fast, self.thinking = as_rule(boundary), fast, thinking
        loading.require_language_model(model)
        self.tokenizer = tokenizer or loading.untouched_tokenizer(model)
        self.model = model if is_lens_model(model) else loading.bridge_of(model, self.tokenizer)
        self._engine = engine_of(self.model)
        watch(self._engine.backend.base_model)
        self.codec = Codec(
            self.tokenizer, self._engine.backend.generation_config.bos_token_id, date, self.context_length
        )
        self.model.eval()
        self._engine.backend.root.eval()

    @classmethod
    def load(
        cls,
        name: str | Path = MODEL,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        boundary: str | BoundaryRule = "paragraph",
        fast: Fast = True,
        thinking: bool = False,
        date: str = DATE,
        device_map: str | dict[str, str | int] | None = None,
        merge: bool = False,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        """Load a model, and bridge it with its weights unprocessed.

        Args:
            name: A hub name or a folder, of a model or of a LoRA adapter that names its base model.
            device: By default a CUDA GPU if there is one, as in TransformerLens.
            dtype: "float32", "bfloat16" or "float16". By default bfloat16 if the checkpoint is stored in it and the
                hardware has it, and otherwise float32.
            boundary: As in `Scope`.
            fast: As in `Scope`.
            thinking: As in `Scope`.
            date: As in `Scope`.
            device_map: Splits the model over devices, as in transformers.
            merge: Add an adapter into the weights, which runs quicker but in bfloat16 rounds a small update away.
            revision: A hub branch, tag or commit.
            trust_remote_code: Let the model run code of its own.
        """
        rule, placement = as_rule(boundary), (pick_device(device), loading.as_dtype(dtype), device_map)
        source: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        model, tokenizer = loading.load_bridge(str(name), *placement, merge, **source)
        return cls(model, tokenizer=tokenizer, boundary=rule, fast=fast, thinking=thinking, date=date)

    @property
    def n_layers(self) -> int:
        """How many blocks the model has."""
        return self.model.cfg.n_layers

    @property
    def context_length(self) -> int:
        """The most tokens that the model reads."""
        return self.model.cfg.n_ctx

    @property
    def dtype(self) -> torch.dtype:
        """The type that the model computes in."""
        return self._engine.dtype

    @property
    def device(self) -> torch.device:
        """Where the model's first weights are."""
        return self._engine.device

    @property
    def date(self) -> str:
        """What the chat template prints as today's date."""
        return self.codec.date.isoformat()

    @property
    def has_chat_template(self) -> bool:
        """False for a base model, whose prompts are continued as they are."""
        return bool(self.tokenizer.chat_template)

    @property
    def eos_tokens(self) -> frozenset[int]:
        """The ids that end a sample: the tokenizer's, and those of the model's generation config."""
        declared = self._engine.backend.generation_config.eos_token_id
        tokens = [self.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        return frozenset(token for token in tokens if token is not None)

    @property
    def token_embeddings(self) -> Float[Tensor, "vocab d_model"]:
        """The embedding matrix."""
        return self._engine.backend.embedding()

    @property
    def unembedding(self) -> Float[Tensor, "vocab d_model"]:
        """The matrix that makes the logits, without the final norm's weight."""
        return self._engine.backend.unembedding()[1]

    @property
    def hook_points(self) -> HookPoints:
        """The model's hook points by name."""
        return self._engine.points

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
        hooks = [*self._engine.active_hooks(), *(hooks if isinstance(hooks, Sequence) else [hooks])]
        return identify(self._engine.backend.base_model, hooks, reread=reread)

    @property
    def cache_key(self) -> Any:
        """All of this Scope that a stored result depends on. Under an opaque hook, no stored result has this key."""
        identity = self.identify(reread=True)
        edits = object() if identity.edits == OPAQUE else identity.edits
        template = [self.tokenizer.chat_template, self.date, self.thinking]
        return [identity.checksum, edits, bool(self.fast), self.boundary, template, sorted(self.eos_tokens)]

    def sites(self, sites: Sites = None, layers: Layers = None) -> list[str]:
        """Full hook names.

        Args:
            sites: Names, patterns ("blocks.*.hook_mlp_out") or names within a block ("attn.hook_z"). By default the
                residual stream: the embedding, then the state after each layer.
            layers: A number, range, slice or list, which narrows the sites.
        """
        return self._engine.points.select(sites, layers)

    @contextmanager
    def hooks(self, *hooks: Hook) -> Iterator[Self]:
        """Apply hooks to every call inside the block, also to calls of `scope.model` itself.

        Args:
            *hooks: Interventions and plain (name, function) pairs. At one site they run in this order.
        """
        with self._engine.hooked(hooks, self._sequences):
            yield self

    @contextmanager
    def hook_point(self, name: str, after: nn.Module) -> Iterator[Self]:
        """Inside the block, make a module's output a site like any other.

        Args:
            name: The new site's name. Start it with "blocks.N." if an experiment is to know its layer.
            after: A module of `scope.model`. If it has several outputs, the first is meant.
        """
        with self._engine.custom_point(name, after):
            yield self

    def explain(self, hooks: Sequence[Hook] = ()) -> str:
        """Which route a call would take, and why, in a sentence.

        Args:
            hooks: The call's hooks. Those already on the model count too.
        """
        return str(self._engine.route(Call(None, hooks, self.fast)))

    @shows_sampling()
    def generate(
        self,
        prompts: Inputs,
        *,
        hooks: Sequence[Hook] = (),
        guidance: Guidance | None = None,
        **settings: Unpack[SamplingOptions],
    ) -> list[Generation]:
        """Continue texts or token lists as they are, and conversations through the chat template.

        Args:
            prompts: One input or a list of them.
            hooks: Interventions and plain (name, function) pairs.
            guidance: Contrast prompts to push the samples away from.
            **settings: The fields of `Sampling`.

        Returns:
            The first prompt's samples, then the second's, and so on.
        """
        with self._scheduler(self._prompts(prompts), Sampling.of(**settings), hooks, guidance) as scheduler:
            return scheduler.finish()

    @shows_sampling(max_tokens=DOCUMENT_TOKENS)
    def write(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        chat: bool | None = None,
        thinking: bool | None = None,
        hooks: Sequence[Hook] = (),
        **settings: Unpack[SamplingOptions],
    ) -> list[Document]:
        """Have the model answer prompts.

        Args:
            prompts: Texts or conversations. If a conversation's last message is the assistant's, the reply goes on
                from it.
            chat: Whether to use the chat template. By default it is used if there is one.
            thinking: Whether the model reasons first. By default as the Scope says.
            hooks: Interventions and plain (name, function) pairs.
            **settings: The fields of `Sampling`.

        Returns:
            The first prompt's samples, then the second's, and so on.
        """
        begun = [self._begin(prompt, chat, thinking) for prompt in given.as_list(prompts)]
        with self._scheduler(begun, self._writing(begun, settings), hooks) as scheduler:
            return self._written(begun, scheduler.finish())

    @shows_sampling(max_tokens=DOCUMENT_TOKENS)
    def write_and_capture(
        self,
        prompts: Prompt | Sequence[Prompt],
        sites: Sites = None,
        *,
        layers: Layers = None,
        chat: bool | None = None,
        thinking: bool | None = None,
        hooks: Sequence[Hook] = (),
        **settings: Unpack[SamplingOptions],
    ) -> tuple[list[Document], Activations]:
        """`write`, and the activations at each boundary from the same passes. A document with no text has no rows.

        Args:
            prompts: As in `write`.
            sites: As in `capture`.
            layers: As in `capture`.
            chat: As in `write`.
            thinking: As in `write`.
            hooks: Interventions and plain (name, function) pairs. They act before the sites are read.
            **settings: The fields of `Sampling`.
        """
        begun, names = [self._begin(p, chat, thinking) for p in given.as_list(prompts)], self.sites(sites, layers)
        recorder = BoundaryRecorder(self.boundary)
        # Otherwise every boundary is captured afterwards, which lets several processes share the writing.
        records = not any(map(has_key_axis, names)) and (processes.count() == 1 or self._is_opaque(hooks))
        with self._scheduler(
            begun, self._writing(begun, settings), hooks, None, names, recorder if records else None
        ) as scheduler:
            written = self._written(begun, scheduler.finish())
        rows = [row for index, document in enumerate(written) for row in given.boundary_rows(index, document)]
        return written, self._recorded(recorder, scheduler, written, rows, names, hooks)

    @shows_sampling(max_tokens=DOCUMENT_TOKENS, progress=False)
    def stream(
        self,
        prompt: Prompt,
        sites: Sites = None,
        *,
        on_text: Callable[[str], None] | None = None,
        chat: bool | None = None,
        thinking: bool | None = None,
        hooks: Sequence[Hook] = (),
        **settings: Unpack[SamplingOptions],
    ) -> Iterator[tuple[Document, Activations | None]]:
        """Write one document, and pause as each paragraph begins. In a pause the hooks are off the model.

        Args:
            prompt: As in `write`.
            sites: As in `capture`.
            on_text: Gets the reply so far after each token, unless that begins a paragraph.
            chat: As in `write`.
            thinking: As in `write`.
            hooks: Interventions and plain (name, function) pairs.
            **settings: The fields of `Sampling`.

        Returns:
            At each pause, the document so far with its new boundary's activations. Then the whole one, with None.
        """
        begun, names = [self._begin(prompt, chat, thinking)], self.sites(sites)
        sampling, recorder = self._writing(begun, {"progress": False} | settings), BoundaryRecorder(self.boundary)
        if sampling.samples != 1:
            raise ParascopeError("Only one document can be followed as it is written, so leave out `samples`.")
        with self._scheduler(begun, sampling, hooks, None, names, recorder) as scheduler:
            sample, seen, is_unsure = scheduler.samples[0], 0, False
            while not sample.finish:
                at_next_unit = recorder.pause_at_the_next_unit(lambda: on_text and on_text(sample.text))
                scheduler.proceed(until=iter([False, True]).__next__ if is_unsure else at_next_unit)
                document = documents.with_reply(self.codec, self.boundary, begun[0], [*sample.tokens], sample.finish)
                # What looks like a paragraph may be half a reasoning marker, so the next token decides.
                is_unsure = not sample.finish and any(may_become_marker(p.text) for p in document.paragraphs[-1:])
                for row in given.boundary_rows(0, document)[seen : len(document.paragraphs) - is_unsure]:
                    yield document, self._recorded(recorder, scheduler, [document], [row], names, hooks)
                    seen += 1
        yield document, None

    def read(self, prompt: Prompt, text: str, *, chat: bool | None = None, thinking: bool | None = None) -> Document:
        """The Document in which the model gave a reply that you already have.

        Args:
            prompt: A text or a conversation.
            text: The reply.
            chat: As in `write`.
            thinking: As in `write`.
        """
        document = self._with_text(self._begin(prompt, chat, thinking), text)
        if not document.paragraphs:
            raise ParascopeError("The text is blank, so it has no boundary. Pass at least one paragraph.")
        self.to_tokens(document)
        return document

    def capture(
        self,
        inputs: Inputs,
        sites: Sites = None,
        *,
        at: At | None = None,
        layers: Layers = None,
        hooks: Sequence[Hook] = (),
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Activations:
        """Read activations. Only the layers and tokens that they depend on are computed.

        Args:
            inputs: Documents, texts, conversations or token lists. A conversation's last message is its reply if it
                is the assistant's.
            sites: Names, patterns or names within a block. By default the residual stream.
            at: By default each boundary, a row each. A position, or equally long lists of them, gives a row for each
                input; negative ones count from its end. "all", a slice, a selector such as `Span`, or lists of
                unequal length give a row for each token.
            layers: A number, range, slice or list, which narrows the sites.
            hooks: They act before the sites are read. In a Document their negative positions count from the end of
                the prompt, as they did while it was written.
            batch_size: The most rows in one pass.
            progress: Show a bar.
        """
        require_positive(batch_size=batch_size)
        sequences, names = self._inputs(inputs), self.sites(sites, layers)
        rows, call = given.rows_to_capture(sequences, at), Call(sequences, hooks, self.fast, batch_size=batch_size)
        vectors = capture(self._engine, call, given.positions_by_input(rows, len(sequences)), names, progress)
        indices = range(len(sequences))
        known = list(map(sequences.document, indices)) if given.is_per_token(at) else sequences.documents
        return self._activations(vectors, rows, known, hooks)

    def logits(
        self, inputs: Inputs, *, at: At = -1, hooks: Sequence[Hook] = (), batch_size: int | None = None
    ) -> Float[Tensor, "row position vocab"]:
        """The next-token logits at chosen positions, in float32 on the CPU. They are computed nowhere else.

        Args:
            inputs: As in `generate`, so all of a conversation is the prompt.
            at: As in `capture`, whose rows the result has.
            hooks: As in `capture`.
            batch_size: The most rows in one pass.
        """
        require_positive(batch_size=batch_size)
        rows = given.rows_to_capture(sequences := self._inputs(self._prompts(inputs)), at)
        call = Call(sequences, hooks, self.fast, batch_size=batch_size)
        flat = likelihood.logits_at(self._engine, call, given.positions_by_input(rows, len(sequences)))
        return einops.rearrange(flat, "(row position) vocab -> row position vocab", row=len(rows))

    def unembed(self, states: Float[Tensor, "row d_model"]) -> Float[Tensor, "row vocab"]:
        """The logits that the model gives if these are its final residual states. It costs one token's pass in all.

        Args:
            states: A state for each row.
        """
        if states.ndim != 2 or not len(states) or states.shape[1] != self.model.cfg.d_model:
            raise ParascopeError(
                f"The states have the shape {tuple(states.shape)}. Give rows of {self.model.cfg.d_model}."
            )
        call = Call(self._sequences([[self.codec.start]]), fast=self.fast)
        return likelihood.unembed(self._engine, call, self.sites(layers=-1)[0], states)

    def log_probs(
        self,
        prompts: Inputs,
        answers: Sequence[str | Sequence[int]],
        *,
        hooks: Sequence[Hook] = (),
        gradients: bool = False,
    ) -> Float[Tensor, " token"]:
        """The log-probability of every answer token, answer after answer. Its own logit is computed in float32.

        Args:
            prompts: As in `generate`.
            answers: A text or a list of ids for each prompt.
            hooks: Their negative positions count from the end of the prompt.
            gradients: Keep the graph, for training.
        """
        starts = self._inputs(self._prompts(prompts))
        if isinstance(answers, str) or len(answers) != len(starts) or not all(map(len, answers)):
            raise ParascopeError(f"Give a list with one answer, not empty, for each of the {len(starts)} prompts.")
        pairs = zip(starts.tokens, answers, strict=True)
        ids = [self.codec.encode_after(start, a, literal=True) if isinstance(a, str) else a for start, a in pairs]
        whole = self.to_tokens([[*start, *answer] for start, answer in zip(starts.tokens, ids, strict=True)])
        lengths = [len(tokens) - 1 for tokens in whole]
        sequences = replace(starts, tokens=[t[:-1] for t in whole], prompt_lengths=starts.limits, limits=lengths)
        call = Call(sequences, hooks, self.fast, gradients=gradients)
        return likelihood.answer_log_probs(self._engine, call, ids)

    def prompt_tokens(self, prompt: Prompt, chat: bool | None = None, thinking: bool | None = None) -> list[int]:
        """The ids that `write` and `read` put before the reply.

        Args:
            prompt: A text or a conversation.
            chat: As in `write`.
            thinking: As in `write`.
        """
        return self._begin(prompt, chat, thinking).tokens

    def to_tokens(self, inputs: Inputs, new_tokens: int = 0) -> list[list[int]]:
        """Each input's ids, as `generate` would take them.

        Args:
            inputs: As in `generate`.
            new_tokens: How many more tokens must fit the model's context after each.
        """
        return given.token_lists(self._prompts(inputs), self.codec, self.model.cfg, new_tokens)

    def for_adapter(self) -> Self:
        """A Scope on a plain transformers model that shares these weights, for PEFT to wrap.

        That model is its `model.original_model`, and its sites are those of the residual stream.
        """
        scope = copy.copy(self)
        scope._engine = Engine(AdapterBackend(self._engine.backend))
        scope.model = scope._engine.model
        return scope

    def _begin(self, prompt: Prompt, chat: bool | None = None, thinking: bool | None = None) -> Document:
        return documents.begin(self.codec, prompt, chat, self.thinking if thinking is None else thinking)

    def _prompts(self, inputs: Inputs) -> list[Any]:
        return [self._begin(item) if is_conversation(item) else item for item in given.as_list(inputs)]

    def _with_text(self, begun: Document, text: str) -> Document:
        return documents.with_reply(self.codec, self.boundary, begun, self.codec.encode_after(begun.tokens, text), None)

    def _written(self, begun: Sequence[Document], replies: Sequence[Generation]) -> list[Document]:
        starts = (document for document in begun for _ in range(len(replies) // len(begun)))
        pairs = zip(starts, replies, strict=True)
        return [documents.with_reply(self.codec, self.boundary, start, r.tokens, r.finish) for start, r in pairs]

    def _writing(self, begun: Sequence[Document], settings: Any) -> Sampling:
        """The settings for documents, which by default are as long as the context allows, up to a limit."""
        left = max(1, self.context_length - max(document.prompt_length for document in begun))
        return Sampling.of(**{"max_tokens": min(DOCUMENT_TOKENS, left)} | settings)

    def _sequences(self, tokens: Sequence[Sequence[int]], items: Sequence[Any] = ()) -> Sequences:
        lengths, known = list(map(len, tokens)), [item if isinstance(item, Document) else None for item in items]
        return Sequences(tokens, lengths, lengths, self.codec, self.boundary, known)

    def _inputs(self, inputs: Inputs) -> Sequences:
        """Inputs that are only read. Their edits count from the end of the prompt."""
        items = given.as_list(inputs)
        for index, item in enumerate(items):
            if is_conversation(item):
                has_reply = as_messages(item)[-1]["role"] == "assistant"
                items[index] = (
                    self._with_text(self._begin(item[:-1]), item[-1]["content"]) if has_reply else self._begin(item)
                )
        sequences = self._sequences(self.to_tokens(items), items)
        ends = zip(sequences.documents, sequences.limits, strict=True)
        return replace(sequences, prompt_lengths=[known.prompt_length if known else end for known, end in ends])

    def _scheduler(
        self,
        prompts: list[Any],
        settings: Sampling,
        hooks: Sequence[Hook],
        guidance: Guidance | None = None,
        sites: Sequence[str] = (),
        recorder: BoundaryRecorder | None = None,
    ) -> Scheduler:
        contrasts = self._prompts(guidance.prompts) if guidance else []
        if guidance and len(contrasts) not in (1, len(prompts)):
            raise ParascopeError(
                f"There are {len(contrasts)} contrasts for {len(prompts)} prompts. Give one, or one each."
            )
        items = prompts + contrasts * (len(prompts) if len(contrasts) == 1 else 1)
        sequences = self._sequences(self.to_tokens(items, settings.max_tokens), items)
        limits = [length + settings.max_tokens - 1 for length in sequences.limits]
        rows = [index % len(prompts) for index in range(len(items))]
        sequences = replace(sequences, limits=limits, given_rows=rows, n_contrasts=len(items) - len(prompts))
        call = Call(sequences, hooks, self.fast, guidance.hooks if guidance else ())
        return Scheduler(self._engine, call, settings, self.eos_tokens, guidance, sites if recorder else (), recorder)

    def _is_opaque(self, hooks: Sequence[Hook]) -> bool:
        return self._engine.route(Call(None, hooks, self.fast)).rows_are_watched

    def _recorded(
        self,
        recorder: BoundaryRecorder,
        scheduler: Scheduler,
        written: Sequence[Document],
        rows: list[Row],
        sites: Sequence[str],
        hooks: Sequence[Hook],
    ) -> Activations:
        """These boundaries' activations. One that was recognised too late to be recorded is captured now."""
        keys = [(scheduler.samples[r.document], r.position + 1 - written[r.document].prompt_length) for r in rows]
        late = {key: row for key, row in zip(keys, rows, strict=True) if sites and key not in recorder.kept}
        if late and self._is_opaque(hooks):
            raise ParascopeError(
                "Some of these activations cannot be read while the model writes, and a hook of yours might act "
                "differently in a second pass. Call write and then capture."
            )
        if late:
            sequences = replace(self._inputs(written), given_rows=[sample.sequence for sample in scheduler.samples])
            wanted = given.positions_by_input(list(late.values()), len(written))
            recorder.add(list(late), capture(self._engine, Call(sequences, hooks, self.fast), wanted, sites))
        return self._activations(recorder.take(keys, sites), rows, written, hooks)

    def _activations(
        self, vectors: dict[str, Tensor], rows: list[Row], known: Sequence[Document | None], hooks: Sequence[Hook]
    ) -> Activations:
        tensors = {
            site: einops.rearrange(flat, "(row position) ... -> row position ...", row=len(rows))
            for site, flat in vectors.items()
        }
        return Activations(tensors, rows, self.identify(hooks), {n: d for n, d in enumerate(known) if d is not None})

    def __repr__(self) -> str:
        return f"Scope({self.model.cfg.model_name}, {self.n_layers} layers, {self.dtype} on {self.device})"
