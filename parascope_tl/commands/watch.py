"""`parascope-tl watch`."""

from ..analysis.forecasting import near, watch
from ..scoring.cosine import Embedder
from .choosing import check_decoder, load_decoder
from .common import load_scope, sampling_of
from .options import Watch


def run(options: Watch) -> None:
    check_decoder(options)
    sampling = sampling_of(options)
    scope, embedder = load_scope(options, options.model), Embedder(options.embedder, options.device)
    watched = watch(
        scope,
        options.prompt,
        load_decoder(options, scope),
        callback=near(options.stop_near, embedder, options.threshold) if options.stop_near else None,
        embedder=embedder,
        decoding={"max_tokens": options.forecast_tokens, "temperature": options.temperature},
        chat=options.chat,
        **sampling,
    )
    if watched.document.finish == "stopped":
        print(f"Stopped: that forecast is near {' or '.join(options.stop_near)}.")
