"""`parascope-tl watch`."""

from ..analysis.forecasting import near, watch
from .choosing import load_decoding, uses_chat
from .common import sampling_of
from .options import Watch


def run(options: Watch) -> None:
    sampling = sampling_of(options)
    scope, decoder, embedder = load_decoding(options)
    watched = watch(
        scope,
        options.prompt,
        decoder,
        callback=near(options.stop_near, embedder, options.threshold) if options.stop_near else None,
        embedder=embedder,
        decoding={"max_tokens": options.forecast_tokens, "temperature": options.temperature},
        chat=uses_chat(options),
        **sampling,
    )
    if watched.document.finish == "stopped":
        print(f"Stopped: that forecast is near {' or '.join(options.stop_near)}.")
