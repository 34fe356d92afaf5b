"""The one reader of users' tables, and a CSV writer that is safe to open in a spreadsheet."""

import csv
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow.parquet

from ..errors import ParascopeError
from .atomic import write_text
from .cells import Converter, as_text, without_nan

Record = dict[str, Any]
Located = Iterator[tuple[str, Record]]

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_LINES_ABOVE_HEADER = 20
_LONGEST_LINE = 2**24
_LARGEST_JSON_LIST = 2**30


def read_table(
    path: str | Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    may_be_blank: Collection[str] = (),
    converters: Mapping[str, Converter] | None = None,
) -> Iterator[Record]:
    """The rows of a CSV, TSV, JSON Lines, JSON or Parquet file or, for one column, the lines of a text file.

    The named columns are found in any case and spacing, and come back under these names, as text. Other
    columns come back as they are. A column in `converters` is found in the same way, and goes through its function.
    """
    path = Path(path)
    if not path.is_file():
        raise ParascopeError(f"There is no file at {path}. Check the path.")
    converters = dict.fromkeys([*required, *optional], as_text) | dict(converters or {})
    known = {_plain(name): name for name in converters}
    count = 0
    try:
        for place, cells in _records(path, required):
            if all(value is None or not str(value).strip() for value in cells.values()):
                continue
            record = _named(f"{path}, {place}", cells, known, converters)
            _require_filled(f"{path}, {place}", record, required, may_be_blank)
            yield record
            count += 1
    except UnicodeDecodeError:
        raise ParascopeError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').") from None
    if not count:
        raise ParascopeError(f"{path} has no rows. It needs at least one, with {', '.join(required)}.")


def tables_in(folder: Path) -> list[Path]:
    return sorted(own for own in folder.iterdir() if own.suffix.lower() in TABLE_SUFFIXES and own.name[0] != ".")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _named(place: str, cells: Record, known: dict[str, str], converters: Mapping[str, Converter]) -> Record:
    record: Record = {}
    for given, value in cells.items():
        name, value = known.get(_plain(given), given), without_nan(value)
        if name in record:
            raise ParascopeError(f"{place}: two columns are called {name!r}. Rename one.")
        try:
            record[name] = converters[name](value) if name in converters else value
        except ValueError as advice:
            raise ParascopeError(f"{place}: {name!r} is {value!r:.40}. {advice}") from None
    return record


def _require_filled(place: str, record: Record, required: Sequence[str], may_be_blank: Collection[str]) -> None:
    for name in required:
        if name not in record:
            raise ParascopeError(f"{place}: there is no {name!r}, only {list(record)}. Add or rename a column.")
        if record[name] in ("", None) and name not in may_be_blank:
            raise ParascopeError(f"{place}: {name!r} is blank. Fill it in, or delete the row.")


def _records(path: Path, required: Sequence[str]) -> Located:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _parquet(path)
        return
    with path.open(encoding="utf-8-sig") as file:
        if suffix in (".jsonl", ".ndjson", ".json"):
            yield from _json(path, file, required[0])
        elif suffix in (".txt", "") and len(required) == 1:
            yield from (
                (f"line {number}", {required[0]: line}) for number, line in enumerate(_lines(path, file), start=1)
            )
        elif suffix in (".csv", ".tsv", ".txt", ""):
            yield from _delimited(path, file, required)
        else:
            raise ParascopeError(f"Cannot read {path}. Save it as .csv, .tsv, .jsonl, .json, .parquet or .txt.")


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), start=1):
        if len(line) > _LONGEST_LINE:
            raise ParascopeError(
                f"{path}, line {number}: it has over {_LONGEST_LINE:,} characters. Put one row on a line."
            )
        yield line


def _parquet(path: Path) -> Located:
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(4096)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
    except pyarrow.ArrowInvalid as error:
        raise ParascopeError(f"{path} is not a whole Parquet file ({error}). Export it again.") from None


def _json(path: Path, file: TextIO, first_column: str) -> Located:
    def parse(text: str, line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise ParascopeError(
                f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}). "
                "Write one object a line, or one list of objects."
            ) from None

    is_list = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    items = (
        (f"line {n}", parse(line.rstrip(), n)) for n, line in enumerate(_lines(path, file), start=1) if line.strip()
    )
    if is_list:
        if path.stat().st_size > _LARGEST_JSON_LIST:
            raise ParascopeError(f"{path} is one JSON list of over 1 GB, which must be read whole. Use JSON Lines.")
        items = ((f"item {n}", item) for n, item in enumerate(parse(file.read(), 1), start=1))
    return ((place, item if isinstance(item, dict) else {first_column: item}) for place, item in items)


def _delimited(path: Path, file: TextIO, required: Sequence[str]) -> Located:
    csv.field_size_limit(_LONGEST_LINE)
    skipped, separator = _find_header(path, list(islice(_lines(path, file), _LINES_ABOVE_HEADER)), required)
    file.seek(0)
    reader = csv.reader(
        islice(_lines(path, file), skipped, None), delimiter=separator, strict=True, skipinitialspace=True
    )
    header = [name.strip() for name in next(reader)]
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise ParascopeError(f"{path}, line {skipped + 1}: two columns are called {min(repeated)!r}. Rename one.")
    place = f"line {skipped + 2}"
    try:
        for cells in reader:
            if "".join(cells[len(header) :]).strip():
                raise csv.Error(f"{len(cells)} cells under {len(header)} column names")
            pairs = enumerate(zip(header, cells + [""] * len(header), strict=False), start=1)
            yield place, {name or f"column {number}": cell for number, (name, cell) in pairs if name or cell}
            place = f"line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise ParascopeError(
            f"{path}, {place}: {error}. Put a text that holds a separator or a quote in double quotes, and "
            "double its own quotes."
        ) from None


def _find_header(path: Path, lines: Sequence[str], required: Sequence[str]) -> tuple[int, str]:
    """The first line that names every required column, and the separator that makes it do so."""
    for number, line in enumerate(lines):
        for separator in _NO_SEPARATOR + _SEPARATORS:
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                if set(map(_plain, required)) <= set(map(_plain, names)):
                    return number, separator
    first = next((line.strip() for line in lines if line.strip()), "")
    raise ParascopeError(
        f"{path} has no header with the columns {', '.join(required)}; it starts with {first[:80]!r}. "
        "Add a first row that names them."
    )


def write_csv(path: str | Path, table: pd.DataFrame) -> None:
    """A text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell

    write_text(path, table.map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\r\n"))
