"""`parascope-tl watch`."""

from dataclasses import dataclass

import tyro

from ._decoding import Decoding


@dataclass(frozen=True, kw_only=True)
class Watch(Decoding):
    """Let a model write, and show the forecast of each paragraph before it is written."""

    prompt: tyro.conf.Positional[str]
    """What the model is asked."""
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

    def run(self) -> None:
        from ..analysis.forecasting import near, watch

        sampling = self.sampling_settings()
        scope, decoder, embedder = self.load_decoding()
        watched = watch(
            scope,
            self.prompt,
            decoder,
            callback=near(self.stop_near, embedder, self.threshold) if self.stop_near else None,
            embedder=embedder,
            decoding={"max_tokens": self.forecast_tokens, "temperature": self.temperature},
            chat=self.uses_chat(),
            **sampling,
        )
        if watched.document.finish == "stopped":
            print(f"Stopped: that forecast is near {' or '.join(self.stop_near)}.")
