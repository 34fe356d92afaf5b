"""`parascope-tl watch`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import tyro

from ..errors import ParascopeError
from ._base import Conversing, OnPart
from ._decoding import Decoding

if TYPE_CHECKING:
    from ..scope import Scope
    from ..text.boundaries import BoundaryRule
    from ..text.codec import Prompt


@dataclass(frozen=True, kw_only=True)
class Watch(Decoding, Conversing, OnPart):
    """Let a model write, and show the forecast of each paragraph before it is written."""

    prompt: tyro.conf.Positional[str] = ""
    """What the model is asked."""
    conversation: Path | None = None
    """A file with one conversation. A prompt, if there is one, is the user's next message."""
    boundary: Literal["paragraph", "sentence"] | None = None
    """The unit to forecast. By default paragraphs, or that of --trained."""
    max_tokens: int = 512
    """The longest document."""
    forecast_tokens: int = 32
    """The longest forecast."""
    stop_near: tuple[str, ...] = ()
    """Topics. The writing stops before a paragraph whose forecast is near one."""
    threshold: float = 0.35
    """The cosine from which a forecast is near a topic."""

    name = "watch"
    section = "First steps"
    untrained_decoder = "guided"

    def load_scope(self, model: str, boundary: str | BoundaryRule = "paragraph") -> Scope:
        if self.trained and self.boundary not in (None, name := getattr(boundary, "name", boundary)):
            raise ParascopeError(f"The decoders in {self.trained} were trained on each {name}. Drop --boundary.")
        return super().load_scope(model, self.boundary or boundary)

    def _whole_prompt(self) -> Prompt:
        from ..data.prompts import read_conversations
        from ..text.codec import as_messages

        if not self.conversation:
            if not self.prompt and self.chat:
                raise ParascopeError("There is nothing to answer. Give a prompt, or --conversation.")
            return self.as_conversation(self.prompt)
        if len(found := read_conversations(self.conversation)) != 1:
            raise ParascopeError(f"{self.conversation} has {len(found)} conversations. Give a file with one.")
        return self.as_conversation(as_messages(found[0]) + (as_messages(self.prompt) if self.prompt else []))

    def run(self) -> None:
        from ..analysis.forecasting import near, watch

        sampling, prompt = self.sampling_settings(), self._whole_prompt()
        scope, decoder, embedder = self.load_decoding()
        watched = watch(
            scope,
            prompt,
            decoder,
            callback=near(self.stop_near, embedder, self.threshold) if self.stop_near else None,
            embedder=embedder,
            decoding={"max_tokens": self.forecast_tokens, "temperature": self.temperature},
            chat=None if self.uses_chat() else False,
            thinking=self.thinking,
            part=self.part,
            **sampling,
        )
        if self.part and watched.forecasts.empty:
            fix = "Raise --max-tokens." if self.thinking else "Give --thinking, or drop --part."
            print(f"The model wrote no {self.part}, so nothing was forecast. {fix}")
        if watched.document.finish == "stopped":
            print(f"Stopped: that forecast is near {' or '.join(self.stop_near)}.")
