"""How long a click in the explorer waits for its keywords, for the first decoded text, and for all of it.

It sends the explorer's worker the messages that its page would, so a browser's few milliseconds are left out.
"""

import queue
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any

import pandas as pd
import torch
import tyro

import parascope_tl as pt
from parascope_tl.analysis.explorer_session import Worker
from parascope_tl.analysis.readings import Reader
from parascope_tl.defaults import MODEL

PROMPT = "Write three short paragraphs: one on ocean tides, one on jazz music, and one on baking bread."
REPLY = (
    "Tides rise and fall twice a day as the moon pulls on the oceans.\n\n"
    "Jazz grew out of blues and ragtime in New Orleans, and lives on improvisation.\n\n"
    "Bread needs only flour, water, yeast and salt, and the patience to let it rise."
)


@dataclass(frozen=True)
class Options:
    model: str = MODEL
    clicks: int = 5
    """Each is on a new token. All but the last are cancelled once their decoded text has started."""
    device: str | None = None
    dtype: str | None = None


def events(worker: Worker, inbox: queue.Queue, number: int, wanted: list[Any]) -> Iterator[tuple[str, float, float]]:
    """Each event's name, with the seconds of wall clock and of CPU since the request."""
    wall, cpu = time.perf_counter(), time.process_time()
    worker.receive({"type": "want", "document": number, "wanted": wanted})
    while (message := inbox.get()) != {"type": "status", "text": None}:
        if message["type"] == "error" or any("error" in reading for *_, reading in message.get("rows", ())):
            raise RuntimeError(message)
        for *_, reading in message.get("rows", ()):
            kind, name = message["reader"][:2]
            if "value" in reading or reading["partial"]:
                event = kind if kind == "keywords" else f"{name} {'ends' if 'value' in reading else 'starts'}"
                yield event, time.perf_counter() - wall, time.process_time() - cpu
    yield "all done", time.perf_counter() - wall, time.process_time() - cpu


def main(options: Options) -> None:
    scope = pt.Scope.load(options.model, device=options.device, dtype=options.dtype)
    document, inbox = scope.read(PROMPT, REPLY), queue.Queue[Any]()
    session = pt.explore(scope, document)._session  # noqa: SLF001
    worker, number = Worker(session, inbox.put), session.readings.number
    readers = [Reader("keywords"), *(Reader("decoder", card["name"]) for card in session.page()["decoders"])]
    rows = [("opening, once", *times) for _, *times in events(worker, inbox, number, [])]
    for click in reversed(range(options.clicks)):
        position, seen = document.paragraphs[1].boundary + click, set[str]()
        wanted = [[astuple(reader), position, position, False] for reader in readers]
        for event, *times in events(worker, inbox, number, wanted):
            if event not in seen and not (click and "guided starts" in seen):
                rows.append((event, *times))
            seen.add(event)
            if click and event == "guided starts":
                worker.cancel()
    table = pd.DataFrame(rows, columns=["event", "seconds", "cpu"]).groupby("event", sort=False)
    summary = table.seconds.agg(["count", "median", "max"]).assign(cpu_median=table.cpu.median())
    print(f"{scope}, {torch.get_num_threads()} threads, {len(document.tokens)} tokens", summary.round(2), sep="\n")
    print("Targets, in seconds: keywords within 1, and guided starts within 2.")


if __name__ == "__main__":
    main(tyro.cli(Options))
