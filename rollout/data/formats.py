"""Reads the rows of a data file, by its extension."""

import io
import itertools
import json
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from rollout.data.cells import WrittenNumber
from rollout.data.delimited import delimited_rows
from rollout.errors import RolloutError

Rows = Iterator[tuple[str, Any]]
"""Each row, after its place in the file."""
FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
CODECS = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".br": "brotli",
    ".xz": "xz",
}
CHUNK_CHARACTERS = 2**20
_CONTENT = re.compile(r"[^\s\ufeff]")  # joined files have a BOM in the middle


def file_format(path: Path) -> str | None:
    if path.suffix.lower() in CODECS:
        path = Path(path.stem)
    return FORMATS.get(path.suffix.lower())


def read_rows(
    path: Path, is_prompt_column: Callable[[str], bool], is_answer_column: Callable[[str], bool]
) -> Rows:
    """The header of a CSV file is known by such columns."""
    kind = file_format(path)
    if kind is None:
        raise RolloutError(
            f"{path} is not a data file ({', '.join(FORMATS)}), plain or compressed ({', '.join(CODECS)}). "
            "Save it as one."
        )
    try:
        if kind in ("parquet", "arrow"):
            from rollout.data.columnar import columnar_rows  # pyarrow is slow to import

            content = _read_bytes(path) if path.suffix.lower() in CODECS else None
            yield from columnar_rows(path, content, is_parquet=kind == "parquet")
        elif kind in ("csv", "tsv"):
            usual_delimiter = "\t" if kind == "tsv" else ","
            yield from delimited_rows(
                path, _decoded(path, _read_bytes(path)), is_prompt_column, is_answer_column, usual_delimiter
            )
        else:
            with io.BytesIO(_read_bytes(path)) if path.suffix.lower() in CODECS else path.open("rb") as file:
                encoding = json.detect_encoding(file.read(4))
                file.seek(0)
                yield from _json_rows(path, io.TextIOWrapper(file, encoding))
    except UnicodeDecodeError:
        _decoded(path, _read_bytes(path))  # which names the line
        raise
    except OSError as error:
        raise RolloutError(f"Cannot read the data file {path}: {error.strerror or error}.") from error


def _read_bytes(path: Path) -> bytes:
    raw, codec = path.read_bytes(), CODECS.get(path.suffix.lower())
    if codec is None:
        return raw
    import pyarrow

    try:
        if codec == "xz":  # which pyarrow lacks
            return lzma.decompress(raw)
        return pyarrow.input_stream(pyarrow.py_buffer(raw), compression=codec).read()
    except (OSError, lzma.LZMAError) as error:
        raise RolloutError(
            f"{path} is not a whole {codec} file ({error}). Fetch or save it again."
        ) from error


def _decoded(path: Path, raw: bytes) -> str:
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise RolloutError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_rows(path: Path, file: TextIO) -> Rows:
    """One object after another, on any number of lines; or a list of them, bare or under a single key."""
    values = _json_values(path, file)
    first_two = list(itertools.islice(values, 2))
    if len(first_two) == 1 and (listed := _listed_rows(first_two[0][1])) is not None:
        return ((f"{path}, item {number}", row) for number, row in enumerate(listed, start=1))
    return itertools.chain(first_two, values)


def _json_values(path: Path, file: TextIO) -> Rows:
    """Reads whole lines, a chunk at a time, so that a large file is never all in memory."""
    decoder = json.JSONDecoder(parse_float=_written_number, object_pairs_hook=_without_repeats)
    text, first_line, place = "", 1, f"{path}, line "
    while chunk := file.read(max(CHUNK_CHARACTERS, 3 * len(text))) + file.readline():
        text += chunk
        line, start, end = first_line, 0, 0
        while found := _CONTENT.search(text, end):
            line += text.count("\n", start, found.start())
            start = found.start()
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                stopped = f"{error.msg} at line {first_line + error.lineno - 1}, column {error.colno}"
                unfinished = RolloutError(
                    f"{path}, line {line} is not valid JSON ({stopped}). Give one JSON object per line."
                )
                if error.pos < len(text):  # so more lines would not mend it
                    raise unfinished from None
                break
            except (ValueError, RecursionError) as error:
                raise RolloutError(f"{path}, line {line} cannot be read: {error}.") from None
            yield f"{place}{line}", value
        kept_from = start if found else len(text)
        text, first_line = text[kept_from:], line + text.count("\n", start, kept_from)
    if text:
        raise unfinished


def _listed_rows(value: Any) -> list[Any] | None:
    if _is_pandas_table(value):
        return [
            {name: column[index] for name, column in value.items()} for index in next(iter(value.values()))
        ]
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
        if isinstance(value, list) and any(map(_is_message, value)):
            return None  # one row, of chat messages
    return value if isinstance(value, list) else None


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or "human" in item or {"from", "value"} <= item.keys())


def _is_pandas_table(value: Any) -> bool:
    """By default, to_json writes each column as an object whose keys are the rows' numbers."""
    columns = list(value.values()) if isinstance(value, dict) else []
    if not columns or not all(isinstance(column, dict) for column in columns):
        return False
    return all(map(str.isdecimal, columns[0])) and all(
        column.keys() == columns[0].keys() for column in columns
    )


def _written_number(text: str) -> WrittenNumber:
    number = WrittenNumber(text)
    number.text = text
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = {}
    for key, value in pairs:
        row[sys.intern(key)] = value  # else each row has its own copy of the keys
    if len(row) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} appears twice")
    return row
