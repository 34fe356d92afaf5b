"""What commands write: the check of their output paths, and an experiment's run folder."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from ..errors import ParascopeError
from ..files.atomic import Records, check_table, save_table, write_bytes, write_json_lines, write_text
from ..files.formats import Format
from ..files.hashing import digest, file_hash
from ..files.outputs import Layout, check_file, check_folder, output_folder, require_same_settings
from ..files.tables import tables_in, write_csv
from ..hooks.identity import ModelIdentity
from ..scope import Scope
from ..viz.report import Report

FORMAT = Format("run", 2)
REPORT_FILES = ("results.csv", "report.html", "*.png")
LAYOUT = Layout(FORMAT, "config.json", (*REPORT_FILES, "samples.jsonl"), work=("*",))
_DECODED_COLUMNS = ("method", "document", "paragraph", "tokens", "cut", "sample", "reference", "candidate", "encoder")
_RETIRED = {"oracle_depths"}  # options that a stored run may have, and no command has now
_SCORE_PREFIXES = ("cosine", "specific", "chance", "bleurt", "judge_")

Outputs = dict[Path, Layout | Format | Literal["table", "folder"]]
"""What each path becomes: a folder of a layout, a file of a format, a JSON Lines table or a folder of outputs."""


def check_outputs(outputs: Outputs, inputs: Sequence[Path]) -> None:
    """Refuse any output that is an input, lies in a model's folder or would replace what we did not write."""
    for path, kind in outputs.items():
        if isinstance(kind, Format):
            check_file(path, kind.wrote, inputs)
        elif kind != "table":
            check_folder(path, kind if isinstance(kind, Layout) else None, inputs)
        elif path.suffix.lower() == ".jsonl":
            check_table(path, inputs, _holds_decodings)
        else:
            raise ParascopeError(f"The output is JSON Lines, so name a file that ends in .jsonl, not {path}.")


def save_rows(path: Path, rows: Records) -> None:
    """Write the JSON Lines file that --out names."""
    save_table(path, rows, recognise=_holds_decodings)


def _holds_decodings(path: Path) -> bool:
    """Release 0.3 kept no receipts, so its decodings are known by their columns. With one more they are the user's."""
    try:
        with path.open("rb") as file:
            columns = tuple(map(str, json.loads(file.readline(2**24))))
    except (OSError, ValueError, TypeError, RecursionError):
        return False
    return tuple(name for name in columns if not name.startswith(_SCORE_PREFIXES)) == _DECODED_COLUMNS


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows for JSON, which has no NaN."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def save_report(folder: Path, report: Report, results: pd.DataFrame) -> None:
    """Write results.csv, the figures and report.html."""
    write_csv(folder / "results.csv", results)
    for name, png in report.figures.items():
        write_bytes(folder / f"{name}.png", png)
    write_text(folder / "report.html", report.html())
    print(f"Report: {folder / 'report.html'}")


class RunFolder:
    """An experiment's folder, which never mixes the results of different options, input files or models.

    Args:
        path: The folder.
        command: The name of the command.
        options: All its options.
        defaults: The default of each option that a second run must repeat.
        inputs: The files and folders of tables that it reads.
    """

    def __init__(
        self, path: Path, command: str, options: dict[str, Any], defaults: Mapping[str, Any], inputs: Sequence[Path]
    ) -> None:
        self.path, self._defaults = path, defaults
        hashes = {str(given): _hash_tables(given) for given in inputs}
        self._config: dict[str, Any] = {"command": command, "options": options, "inputs": hashes, "models": {}}
        self._stored: dict[str, Any] = {}

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out. An earlier config.json stays until new results replace those that it describes."""
        with output_folder(self.path, LAYOUT, self._config, require_same=self._require_same) as stored:
            self._stored, before = stored or {}, set(self.path.iterdir())
            try:
                yield
            except BaseException:
                # A run that made nothing must not leave a claim on files that the user puts here later.
                if stored is None and set(self.path.iterdir()) == before:
                    (self.path / LAYOUT.manifest).unlink(missing_ok=True)
                raise

    def record_model(self, name: str, scope: Scope) -> None:
        """Note a model that the run has loaded, and refuse one that is not what the earlier run had by that name."""
        dtype, identity = _dtype_name(scope), scope.identify(reread=True)
        if stored := self._stored.get("models", {}).get(name):
            ModelIdentity(**stored["identity"]).require_same_edits(identity, f"The run in {self.path}")
            require_same_settings(self.path, {"dtype": stored["dtype"]}, {"dtype": dtype})
        self._config["models"][name] = {"identity": asdict(identity), "dtype": dtype, "device": str(scope.device)}

    def save(self, report: Report, results: pd.DataFrame, samples: pd.DataFrame, scope: Scope | None) -> None:
        """Write config.json, samples.jsonl and the report. `scope` is the model that was studied, if only one was."""
        options, models = self._config["options"], self._config["models"]
        dtypes = {_dtype_name(scope)} if scope else {model["dtype"] for model in models.values()}
        if len(dtypes) == 1:
            options = options | {"dtype": dtypes.pop()}
        report.section("Settings", repr(scope) if scope else "")
        report.table(pd.DataFrame({"option": list(options), "value": map(str, options.values())}))
        studied = asdict(scope.identity) if scope else None
        models = self._stored.get("models", {}) | models
        FORMAT.save_manifest(
            self.path / LAYOUT.manifest, self._config | {"options": options, "models": models, "model": studied}
        )
        write_json_lines(self.path / "samples.jsonl", records(samples))
        save_report(self.path, report, results)

    def _require_same(self, stored: Mapping[str, Any]) -> None:
        command, options = self._config["command"], self._config["options"]
        if stored.get("command", command) != command or stored["options"].keys() - options.keys() - _RETIRED:
            raise ParascopeError(f"{self.path} holds the results of another command. Use another folder, or delete it.")
        # An option that is newer than the stored run counts as having had its default.
        earlier = {name: stored["options"].get(name, default) for name, default in self._defaults.items()}
        if None in (earlier["dtype"], options["dtype"]):
            del earlier["dtype"]  # it is known only once the model has loaded
        require_same_settings(self.path, earlier, {name: options[name] for name in earlier})
        for path, old_hash in stored.get("inputs", {}).items():
            if self._config["inputs"].get(path) != old_hash:
                raise ParascopeError(
                    f"{path} has changed since the run in {self.path}. Use another folder, or delete it."
                )


def _dtype_name(scope: Scope) -> str:
    return str(scope.dtype).removeprefix("torch.")


def _hash_tables(path: Path) -> str:
    return digest([file_hash(file) for file in (tables_in(path) if path.is_dir() else [path])])[:16]
