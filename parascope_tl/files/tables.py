"""The one reader of users' tables, with converters for their cells, and a CSV writer that is safe for spreadsheets."""

import csv
import json
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, tee
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pandas as pd
import pyarrow.parquet

from ..errors import ParascopeError
from .atomic import write_text

Converter = Callable[[Any], Any]
"""Gives a cell's value, or refuses it with a ValueError that says what to write."""

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_LONGEST_NUMBER = 300  # a float holds no more digits


Record = dict[str, Any]
Located = Iterator[tuple[str, Record]]
Columns = Mapping[str, Sequence[str]]

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_LINES_ABOVE_HEADER = 20
_LONGEST_LINE = 2**24
_LARGEST_WHOLE_JSON = 2**30
_SAVE_AS_UTF8 = "Save it as UTF-8 (in Excel, 'CSV UTF-8')."
_QUOTE_IT = "Put a text that holds a separator or a quote in double quotes, and double its own quotes."


def read_table(
    path: str | Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    may_be_blank: Collection[str] = (),
    converters: Mapping[str, Converter] | None = None,
    columns: Columns | None = None,
) -> Iterator[Record]:
    """Read a CSV, TSV, JSON Lines, JSON or Parquet file or, for one column, the lines of a text file.

    The named columns are found in any case and spacing, and come back under these names, as text. Other
    columns come back as they are.

    Args:
        path: The file. Its suffix gives its format.
        required: The columns that every row must fill.
        optional: Further text columns, which may be missing.
        may_be_blank: The required columns whose cells may be empty.
        converters: For a column, the function that each of its cells goes through.
        columns: For a required column, the names that it may have in the file. The first that is found is read.

    Returns:
        A dictionary for each row that is not blank.
    """
    path = Path(path)
    if not path.is_file():
        raise ParascopeError(f"There is no file at {path}. Check the path.")
    converters = dict.fromkeys([*required, *optional], as_text) | dict(converters or {})
    known = {_plain(name): name for name in converters}
    wanted = {name: (columns or {}).get(name) or [name] for name in required}
    count = 0
    try:
        for place, cells in _records(path, wanted):
            if all(value is None or not str(value).strip() for value in cells.values()):
                continue
            cells = renamed(f"{path}, {place}", cells, wanted) if columns else cells
            record = _converted(f"{path}, {place}", cells, known, converters)
            _require_filled(f"{path}, {place}", record, required, may_be_blank)
            yield record
            count += 1
    except UnicodeDecodeError:
        raise ParascopeError(f"{path} is not UTF-8 text. {_SAVE_AS_UTF8}") from None
    except RecursionError:
        raise ParascopeError(f"{path} nests its lists or objects too deeply. Write one flat object a row.") from None
    if not count:
        raise ParascopeError(f"{path} has no rows. It needs at least one, with {', '.join(required)}.")


def tables_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix.lower() in TABLE_SUFFIXES and path.name[0] != ".")


def renamed(place: str, cells: Record, columns: Columns) -> Record:
    """A row in which each of `columns` holds the first of its names that the row has."""
    given, chosen = {_plain(name): name for name in cells}, {}
    for column, names in columns.items():
        if not (found := [given[_plain(name)] for name in names if _plain(name) in given]):
            raise _no_column(place, names, list(cells))
        chosen[column] = cells[found[0]]
    replaced = set(map(_plain, columns))
    return {name: cell for name, cell in cells.items() if _plain(name) not in replaced} | chosen


class MissingColumnError(ParascopeError):
    """A table lacks a column, which may be there under another name."""


def _no_column(place: str, names: Sequence[str], found: Sequence[str]) -> MissingColumnError:
    return MissingColumnError(
        f"{place}: there is no {' or '.join(map(repr, names))}, only {found!r:.300}. Add or rename a column."
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _converted(place: str, cells: Record, known: dict[str, str], converters: Mapping[str, Converter]) -> Record:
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
            raise _no_column(place, [name], list(record))
        if record[name] in ("", None) and name not in may_be_blank:
            raise ParascopeError(f"{place}: {name!r} is blank. Fill it in, or delete the row.")


def _records(path: Path, wanted: Columns) -> Located:
    suffix, first_column = path.suffix.lower(), next(iter(wanted.values()))[0]
    if suffix == ".parquet":
        yield from _parquet(path)
        return
    with path.open(encoding="utf-8-sig") as file:
        if suffix in (".jsonl", ".ndjson", ".json"):
            yield from (
                (at, item if isinstance(item, dict) else {first_column: item}) for at, item in _json(path, file)
            )
        elif suffix in (".txt", "") and len(wanted) == 1:
            yield from _text_file(path, file, wanted, first_column)
        elif suffix in (".csv", ".tsv", ".txt", ""):
            yield from _delimited(path, file, wanted)
        else:
            raise ParascopeError(f"Cannot read {path}. Save it as .csv, .tsv, .jsonl, .json, .parquet or .txt.")


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    """From the start of the file."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), start=1):
        if len(line) > _LONGEST_LINE:
            raise ParascopeError(
                f"{path}, line {number}: it has over {_LONGEST_LINE:,} characters. Put one row on a line."
            )
        if "\0" in line:
            raise ParascopeError(f"{path}, line {number}: it has NUL characters, as UTF-16 text does. {_SAVE_AS_UTF8}")
        yield line


def _filled_lines(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in enumerate(_lines(path, file), start=1) if line.strip())


def _text_file(path: Path, file: TextIO, wanted: Columns, column: str) -> Located:
    """One item a line, unless the first line is a header."""
    first = next(_filled_lines(path, file), (0, ""))[1]
    is_titled = _plain(first) == _plain(column)
    # A sentence may hold the column's name between commas, so only tabs may separate names of several words.
    may_be_header = "\t" in first or not re.search(r"\w \w", first)
    if not is_titled and may_be_header and not _best_header([first], wanted).missing:
        return _delimited(path, file, wanted)
    return ((f"line {number}", {column: line}) for number, line in islice(_filled_lines(path, file), is_titled, None))


def _parquet(path: Path) -> Located:
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(4096)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
    except (pyarrow.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise ParascopeError(f"{path} is not a whole Parquet file ({cause}). Export it again.") from None


def _json(path: Path, file: TextIO) -> Iterator[tuple[str, Any]]:
    """The items of a list, one object spread over lines, or a value a line."""
    start = file.read(4096).lstrip()
    if not re.match(r"\[|\{[^}\n]*[{\[,][ \t]*\n|\{\s*\n", start) or "\0" in start:
        return ((f"line {n}", _parse_json(path, line, n)) for n, line in _filled_lines(path, file))
    if path.stat().st_size > _LARGEST_WHOLE_JSON:
        raise ParascopeError(f"{path} is one JSON value of over 1 GB, which must be read whole. Use JSON Lines.")
    file.seek(0)
    whole = _parse_json(path, file.read(), 1)
    return ((f"item {n}", item) for n, item in enumerate(whole if isinstance(whole, list) else [whole], start=1))


def _parse_json(path: Path, text: str, line: int) -> Any:
    try:
        value = json.loads(text)
        if re.search(r"\\u[dD][89a-fA-F]", text):
            json.dumps(value, ensure_ascii=False).encode()
        return value
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        problem = "a second JSON value starts here" if error.msg == "Extra data" else f"not valid JSON ({error.msg})"
        problem += ". Write one object a line, or one list of objects"
    except UnicodeEncodeError as error:
        half = f"\\u{ord(error.object[error.start]):x}"
        line += text.lower().partition(half)[0].count("\n")
        problem = f"{half} is half of a character, as a text that was cut inside an emoji has. Delete it"
    except ValueError:
        line += re.split(r"\d{640}", text)[0].count("\n")
        problem = "a number has too many digits to read. Put it in quotes"
    raise ParascopeError(f"{path}, line {line}: {problem}.")


def _delimited(path: Path, file: TextIO, wanted: Columns) -> Located:
    csv.field_size_limit(_LONGEST_LINE)
    skipped, separator, found, missing = _best_header(list(islice(_lines(path, file), _LINES_ABOVE_HEADER)), wanted)
    if missing:
        raise MissingColumnError(
            f"{path} has no header with the columns {', '.join(' or '.join(wanted[name]) for name in missing)}; "
            f"line {skipped + 1} has {found!r:.300}. Rename the columns, or add a first row that names them."
        )
    rows = _rows(path, islice(_lines(path, file), skipped, None), separator, skipped + 1)
    header = [name.strip() for name in next(rows)[1]]
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise ParascopeError(f"{path}, line {skipped + 1}: two columns are called {min(repeated)!r}. Rename one.")
    for line, cells in rows:
        if "".join(cells[len(header) :]).strip():
            raise ParascopeError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} column names. {_QUOTE_IT}"
            )
        pairs = enumerate(zip(header, cells + [""] * len(header), strict=False), start=1)
        yield f"line {line}", {name or f"column {number}": cell for number, (name, cell) in pairs if name or cell}


def _rows(path: Path, lines: Iterator[str], separator: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the line on which it starts."""
    lines, copies = tee(lines)
    reader, line = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True), first_line
    try:
        for cells in reader:
            spanned = list(islice(copies, first_line + reader.line_num - line))
            if separator in "\t|" and _may_be_several_rows(cells, spanned, separator):
                raise csv.Error(f"a quote opens here and closes on line {line + len(spanned) - 1}, joining the rows")
            yield line, cells
            line += len(spanned)
    except csv.Error as error:
        raise ParascopeError(f"{path}, line {line}: {error}. {_QUOTE_IT} Or use JSON Lines.") from None


def _may_be_several_rows(cells: Sequence[str], lines: Sequence[str], separator: str) -> bool:
    """Many programs write TSV with no quoting, so a quote in it may be part of a text."""
    return any("\n" in cell and separator in cell for cell in cells) and all(
        separator in line for line in lines if line.strip()
    )


class _Header(NamedTuple):
    skipped: int
    separator: str
    names: list[str]
    missing: list[str]


def _best_header(lines: Sequence[str], wanted: Columns) -> _Header:
    """The first line that lacks the fewest wanted columns."""
    headers = []
    for number, line in enumerate(lines):
        for separator in _NO_SEPARATOR + _SEPARATORS if line.strip() else "":
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                plain = set(map(_plain, names))
                missing = [column for column, known in wanted.items() if plain.isdisjoint(map(_plain, known))]
                headers.append(_Header(number, separator, names, missing))
    nothing = _Header(0, _NO_SEPARATOR, [], list(wanted))
    return min(headers, key=lambda header: (len(header.missing), header.skipped, -len(header.names)), default=nothing)


def write_csv(path: str | Path, table: pd.DataFrame) -> None:
    """A text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell

    write_text(path, table.map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\r\n"))


def without_nan(cell: Any) -> Any:
    """NaN is how pandas saves a gap."""
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def as_it_is(cell: Any) -> Any:
    return cell


def as_text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        raise ValueError(f"Make it a text, not a {type(cell).__name__}.")
    return "" if cell is None else str(cell).strip()


def as_name(cell: Any) -> str:
    """A text that rows are grouped by, so an accent is the same however it was typed."""
    return unicodedata.normalize("NFC", as_text(cell))


def as_number(cell: Any) -> float | None:
    """With a decimal point or comma. A blank cell is None."""
    text = as_text(cell)
    if len(text) > _LONGEST_NUMBER:
        raise ValueError("Make it a number of an ordinary size.")
    if isinstance(cell, int | float) or not text:
        return cell if text else None
    if _THOUSANDS.fullmatch(text):
        raise ValueError("Its comma could mark decimals or thousands. Use a decimal point, or no separator.")
    try:
        return int(text) if text.isdecimal() else without_nan(float(text.replace(",", ".")))
    except ValueError:
        raise ValueError("Make it a number.") from None


def one_of(*words: str) -> Converter:
    """In any letter case."""

    def convert(cell: Any) -> str:
        if (word := as_text(cell).casefold()) not in words:
            raise ValueError(f"Use {' or '.join(words)}.")
        return word

    return convert
