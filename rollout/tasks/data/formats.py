"""Reads the rows of a JSONL, JSON, CSV or Parquet file, as people and programs save them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rollout.errors import RolloutError

Rows = Iterator[tuple[str, Any]]
"""Each row, after its place in the file."""
DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 30
TOTALS = ("total", "totals", "subtotal", "grand total", "sum")
# Where a semicolon is the delimiter, a comma is often the decimal mark and a point groups thousands.
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}[,.]\d{3}")


class WrittenNumber(float):
    """A float that remembers its text, so that an answer is never rounded."""

    text: str


class AmbiguousNumber(str):
    """A cell such as 1,500, which is refused only if it is used as the answer."""


def read_rows(path: Path, is_prompt_column: Callable[[str], bool]) -> Rows:
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _parquet_rows(path)
        elif suffix in (".csv", ".tsv"):
            yield from _csv_rows(path, _read_text(path), is_prompt_column)
        elif suffix in (".jsonl", ".ndjson", ".json"):
            yield from _json_rows(path, _read_text(path))
        else:
            raise RolloutError(f"{path} is not a .jsonl, .json, .csv, .tsv or .parquet file. Save it as one.")
    except OSError as error:
        raise RolloutError(f"Cannot read the data file {path}: {error.strerror or error}.") from error


def _read_text(path: Path) -> str:
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise RolloutError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parquet_rows(path: Path) -> Rows:
    import pyarrow  # slow to import
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(4096))
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))
    except pyarrow.ArrowException as error:
        raise RolloutError(
            f"{path} is not a whole Parquet file ({error}). Fetch or save it again."
        ) from error


def _json_rows(path: Path, text: str) -> Rows:
    """One object after another, on any number of lines; or a list of them, bare or under a single key."""
    decoder = json.JSONDecoder(parse_float=_written_number, object_pairs_hook=_without_repeats)
    line, end, content = 1, 0, re.compile(r"[^\s\ufeff]")  # joined files have a BOM in the middle
    while found := content.search(text, end):
        start, is_first = found.start(), end == 0
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            stopped = f"{error.msg} at line {error.lineno}, column {error.colno}"
            raise RolloutError(
                f"{path}, line {line} is not valid JSON ({stopped}). Give one JSON object per line."
            ) from None
        except (ValueError, RecursionError) as error:
            raise RolloutError(f"{path}, line {line} cannot be read: {error}.") from None
        if is_first and not content.search(text, end) and (listed := _listed_rows(value)) is not None:
            yield from ((f"{path}, item {number}", row) for number, row in enumerate(listed, start=1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", start, end)


def _listed_rows(value: Any) -> list[Any] | None:
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
        if isinstance(value, list) and any(isinstance(each, dict) and "role" in each for each in value):
            return None  # one row, of chat messages
    return value if isinstance(value, list) else None


def _written_number(text: str) -> WrittenNumber:
    number = WrittenNumber(text)
    number.text = text
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} appears twice")
    return row


def _csv_rows(path: Path, text: str, is_prompt_column: Callable[[str], bool]) -> Rows:
    stream = io.StringIO(text)
    header, delimiter, header_line = _find_header(path, stream, is_prompt_column)
    named = [name.casefold() for name in header if name]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise RolloutError(f"{path}, line {header_line} has two columns named {repeated[0]!r}. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader = csv.reader(stream, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        place = f"{path}, line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise RolloutError(f"{place} has a quote that is not closed or not doubled ({error}).") from None
        if not any(map(str.strip, cells)) or _names(cells) == header:  # joined files repeat their header
            continue
        pairs = list(itertools.zip_longest(header, cells))
        if any(cell is None if name else name is None and cell.strip() for name, cell in pairs):
            raise RolloutError(
                f"{place} has {len(cells)} cells where the header has {len(header)}. "
                f"Put quotes around any cell with a {delimiter!r} or a line break in it."
            )
        if any(
            name and is_prompt_column(name) and cell.strip(" :").casefold() in TOTALS for name, cell in pairs
        ):
            raise RolloutError(f"{place} looks like a spreadsheet's total, not a prompt. Delete that row.")
        yield place, {name: _cell(cell, delimiter) for name, cell in pairs if name}


def _find_header(
    path: Path, stream: io.StringIO, is_prompt_column: Callable[[str], bool]
) -> tuple[list[str], str, int]:
    """The first line that names a prompt column. Whatever is above it is a title."""
    for number in range(1, MOST_TITLE_LINES + 1):
        line = stream.readline(2**16)
        splits = [
            (_names(next(csv.reader([line], delimiter=each, skipinitialspace=True), [])), each)
            for each in DELIMITERS
        ]
        if headers := [split for split in splits if any(map(is_prompt_column, split[0]))]:
            return *max(headers, key=lambda split: len(split[0])), number
    raise RolloutError(
        f"{path} has no header line with a prompt column. Add one, or name it with data.prompt_key."
    )


def _names(cells: list[str]) -> list[str]:
    names = [cell.lstrip("\ufeff").strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _cell(text: str, delimiter: str) -> str:
    return AmbiguousNumber(text) if delimiter == ";" and _AMBIGUOUS_NUMBER.fullmatch(text.strip()) else text
