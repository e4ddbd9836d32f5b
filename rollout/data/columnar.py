"""Reads the rows of a Parquet or Arrow file."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow
import pyarrow.parquet
from pyarrow import types

from rollout.data.cells import RoundedNumber
from rollout.errors import RolloutError

BATCH_ROWS, BATCH_ROWS_WITH_FILES = 4096, 32
BUFFER_BYTES = 2**20  # without one, all of a row group's column is read at once
_FEATHER_MAGIC = b"ARROW1"


def columnar_rows(path: Path, content: bytes | None, is_parquet: bool) -> Iterator[tuple[str, Any]]:
    """`content` is the file decompressed, if it was compressed as a whole."""
    partition, numbers, place = _partition_columns(path), itertools.count(1), f"{path}, row "
    with pyarrow.OSFile(bytes(path)) if content is None else pyarrow.BufferReader(content) as file:
        try:
            for batch in _batches(file, is_parquet):
                names = batch.schema.names
                if repeated := [name for name in names if names.count(name) > 1]:
                    raise RolloutError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
                for cells in zip(*(_column(path, batch, name) for name in names), strict=True):
                    row = dict(zip(names, cells, strict=True))
                    yield f"{place}{next(numbers)}", partition | row if partition else row
        except (pyarrow.ArrowException, OSError) as error:
            raise RolloutError(
                f"{path} is not a whole {'Parquet' if is_parquet else 'Arrow'} file ({error}). "
                "Fetch or save it again."
            ) from error


def _batches(file: pyarrow.NativeFile, is_parquet: bool) -> Iterator[pyarrow.RecordBatch]:
    if is_parquet:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)
        return table.iter_batches(_batch_rows(table.schema_arrow), use_threads=False)
    # Arrow's file and stream formats share an extension. pandas writes the first, `datasets` the second.
    is_feather = file.read(len(_FEATHER_MAGIC)) == _FEATHER_MAGIC
    file.seek(0)
    reader = pyarrow.ipc.open_file(file) if is_feather else pyarrow.ipc.open_stream(file)
    stored = map(reader.get_batch, range(reader.num_record_batches)) if is_feather else reader
    size = _batch_rows(reader.schema)
    return (batch.slice(first, size) for batch in stored for first in range(0, len(batch), size))


def _batch_rows(schema: pyarrow.Schema) -> int:
    has_files = any("binary" in str(field.type) or "image" in field.name.casefold() for field in schema)
    return BATCH_ROWS_WITH_FILES if has_files else BATCH_ROWS


def _partition_columns(path: Path) -> dict[str, Any]:
    """A partitioned table keeps some columns only in the names of its folders, such as level=3."""
    columns: dict[str, Any] = {}
    for folder in itertools.takewhile(lambda folder: "=" in folder.name, path.parents):
        name, _, value = map(unquote, folder.name.partition("="))
        if value == "__HIVE_DEFAULT_PARTITION__":
            columns[name] = None
        else:
            columns[name] = int(value) if value.isdecimal() and str(int(value)) == value else value
    return columns


def _column(path: Path, batch: pyarrow.RecordBatch, name: str) -> list[Any]:
    try:
        return _values(batch.column(name))
    except (ValueError, OverflowError) as error:
        raise RolloutError(
            f"{path} has a value in the column {name!r} that cannot be read: {error}."
        ) from None


def _values(array: pyarrow.Array) -> list[Any]:
    """to_pylist alone widens 0.3 to 0.30000001192092896, leaves JSON as text and fails on nanoseconds."""
    kind = array.type
    if types.is_dictionary(kind):
        return _values(array.dictionary_decode())
    if types.is_struct(kind):
        fields = {field.name: _values(child) for field, child in zip(kind, array.flatten(), strict=True)}
        return [
            {name: values[index] for name, values in fields.items()} if is_valid else None
            for index, is_valid in enumerate(array.is_valid().to_pylist())
        ]
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        items = iter(_values(array.flatten()))
        lengths = array.value_lengths().to_pylist()
        return [None if length is None else list(itertools.islice(items, length)) for length in lengths]
    if types.is_float16(kind) or types.is_float32(kind):
        return _narrow_floats(array)
    if getattr(kind, "extension_name", None) == "arrow.json":  # how `datasets` stores mixed types
        return [None if text is None else json.loads(text) for text in array.to_pylist()]
    if types.is_timestamp(kind) and kind.unit == "ns":
        array = array.cast(pyarrow.timestamp("us", kind.tz), safe=False)
    return array.to_pylist()


def _narrow_floats(array: pyarrow.Array) -> list[float | None]:
    """Each as the shortest decimal that would be stored as it."""
    stored = array.to_numpy(zero_copy_only=False)
    limits = np.finfo(stored.dtype)
    numbers = stored.astype(str).astype(float).tolist()
    for index in np.flatnonzero(np.abs(stored) > 2 ** (limits.nmant + 1)):  # past the last exact integer
        if float(f"{numbers[index]:.{limits.precision}g}") != numbers[index]:
            numbers[index] = RoundedNumber(stored[index])
    for index in np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False)):
        numbers[index] = None
    return numbers
