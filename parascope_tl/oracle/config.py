"""What an oracle reads and how it is injected: `ao_config.json`, in the released checkpoints' form."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from ..errors import ParascopeError
from ..files.atomic import write_json
from ..files.formats import Format
from ..hooks.identity import ModelIdentity
from .jobs import adapter_layout

FORMAT = Format("oracle", 2)
CONFIG_FILE, RECORD_FILE = "ao_config.json", "oracle.json"
LAYOUT = adapter_layout(FORMAT, CONFIG_FILE, RECORD_FILE)

Combination = tuple[int, ...]
Order = Literal["layer", "position"]
InjectionName = Literal["own-layer", "released"]

_PERCENTS = {1: (25, 50, 75), 3: (25, 50, 75), 6: (15, 30, 45, 60, 75, 90)}
# The released oracles were trained with this before every yes/no question.
_RELEASED_INSTRUCTION = "Answer with 'Yes' or 'No' only. "
_CONFIG_TYPES = {
    "model_name": str,
    "hook_onto_layer": int,
    "steering_coefficient": float,
    "special_token": str,
    "injection": str,
    "slot_bias": float,
}


def layers_at(n_layers: int, percents: Sequence[float]) -> Combination:
    return tuple(dict.fromkeys(min(int(n_layers * percent / 100), n_layers - 1) for percent in percents))


def standard_layers(n_layers: int, count: int) -> tuple[Combination, ...]:
    """The write-up's choice. A single-layer oracle trains on three layers, one at a time."""
    if not 1 <= count <= n_layers:
        raise ParascopeError(f"An oracle reads 1 to {n_layers} layers of this model, not {count}.")
    layers = layers_at(n_layers, _PERCENTS.get(count) or [100 * (n + 1) / (count + 1) for n in range(count)])
    return tuple((layer,) for layer in layers) if count == 1 else (layers,)


def sites_of(layers: Sequence[int]) -> list[str]:
    return [f"blocks.{layer}.hook_resid_post" for layer in layers]


@dataclass(frozen=True)
class OracleConfig:
    """What an oracle reads, and how.

    Args:
        act_layer_combinations: Each set of layers that it was trained to read together.
        model_name: The base model.
        hook_onto_layer: In the released format, the layer after which every vector is added.
        steering_coefficient: In the released format, the strength of that addition.
        special_token: The text that marks a slot.
        injection: "own-layer" or "released".
        slot_bias: Under own-layer injection, what the attention scores for a slot gain.
        order: Whether the released format's slots go layer by layer, or position by position.
        yes_no_instruction: What comes before each yes/no question.
        model: The identity of the base model, if the oracle was made here.
        record: How it was trained.
    """

    act_layer_combinations: tuple[Combination, ...]
    model_name: str = ""
    hook_onto_layer: int = 1
    steering_coefficient: float = 1.0
    special_token: str = " ?"
    injection: InjectionName = "released"
    slot_bias: float = 2.0

    # The released format has no place for the rest, so ours keep it in oracle.json.
    order: Order = "layer"
    yes_no_instruction: str = _RELEASED_INSTRUCTION
    model: ModelIdentity | None = None
    record: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.injection not in get_args(InjectionName):
            raise ParascopeError(f"There is no injection {self.injection!r:.40}. Use 'own-layer' or 'released'.")
        if self.injection == "own-layer" and self.order != "layer":
            raise ParascopeError("Own-layer injection has one slot a position, so it has no order. Use 'released'.")

    @property
    def is_untrained(self) -> bool:
        """Whether it is the model itself, with no adapter."""
        return self.record.get("examples") == {}

    def choose(self, layers: Sequence[int] | None, n_layers: int) -> Combination:
        """These layers, if it can read them.

        Args:
            layers: Layer indices. By default its middle combination.
            n_layers: The model's depth.
        """
        known = self.act_layer_combinations
        chosen = known[len(known) // 2] if layers is None else tuple(layers)
        injected = [self.hook_onto_layer] if self.injection == "released" else list(chosen)
        if not chosen or not all(0 <= layer < n_layers for layer in (*chosen, *injected)):
            raise ParascopeError(
                f"The oracle would read the layers {list(chosen)} and inject at {injected}, but the "
                f"model has layers 0 to {n_layers - 1}. Give layer indices, not percentages."
            )
        if self.injection == "own-layer" and min(chosen) == n_layers - 1:
            raise ParascopeError(
                f"No attention comes after the last layer, so nothing could read its slot. Use 0 to {n_layers - 2}."
            )
        if chosen not in known and not self.is_untrained:
            raise ParascopeError(
                f"The oracle was trained on the layers {' or '.join(str(list(combination)) for combination in known)}, "
                f"not on {list(chosen)}. Pass one of those, or none."
            )
        return chosen

    def save(self, folder: Path) -> None:
        """Write ao_config.json and oracle.json.

        Args:
            folder: The oracle's folder.
        """
        fields = asdict(self)
        ours = {name: fields.pop(name) for name in ("order", "yes_no_instruction", "model", "record")}
        # Without the released format's fields, code that knows only that format cannot misread an own-layer oracle.
        released, own_layer = ("hook_onto_layer", "steering_coefficient"), ("injection", "slot_bias")
        unused = released if self.injection == "own-layer" else own_layer
        write_json(folder / CONFIG_FILE, {name: value for name, value in fields.items() if name not in unused})
        FORMAT.save_manifest(folder / RECORD_FILE, ours)

    @classmethod
    def load(cls, folder: Path, layers: Sequence[int] | None = None) -> Self:
        """Read an oracle's configuration, ours or a released one.

        Args:
            folder: The oracle's folder.
            layers: Stands in where the checkpoint records none.
        """
        path = folder / CONFIG_FILE
        if (folder / "job.json").exists() and not (folder / RECORD_FILE).exists():
            raise ParascopeError(
                f"{folder} holds no finished oracle for questions. If its training was stopped, run that again."
            )
        try:
            given = json.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
            known = given.get("act_layer_combinations") or ([layers] if layers is not None else [])
            settings = {name: kind(given[name]) for name, kind in _CONFIG_TYPES.items() if name in given}
            config = cls(tuple(tuple(map(int, combination)) for combination in known), **settings)
        except (ValueError, TypeError, AttributeError) as error:
            raise ParascopeError(f"{path} is not an oracle's configuration ({error}). Restore it.") from None
        if not known:
            raise ParascopeError(
                f"{folder} has no {CONFIG_FILE} that names its layers. Pass them, such as layers=[9, 18, 27]: "
                "a 3L oracle reads 25, 50 and 75% of the depth, and a 6L one 15, 30, 45, 60, 75 and 90%."
            )
        if not (folder / RECORD_FILE).exists():
            return config
        ours = FORMAT.load_manifest(folder / RECORD_FILE)
        ours["model"] = ours["model"] and ModelIdentity(**ours["model"])
        return replace(config, **ours)
