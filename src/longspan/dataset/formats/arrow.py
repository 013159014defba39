"""Reads Parquet and Arrow files, a few rows at a time."""

from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from typing import IO, Any

from longspan.dataset.formats.files import File, Record
from longspan.dataset.formats.json_rows import check_depth, parse
from longspan.utils.errors import Refused, first_line

_BATCH = 16
# Parquet rows are read one at a time if their mean stored size is over this many bytes. A value that many rows share is
# stored only once, so rows can be far larger than this when read.
_LONG_ROW = 2**12


def read_arrow(file: File) -> Iterator[Record]:
    import pyarrow

    number = 0
    with file.binary() as stream:
        try:
            for batch in _batches(stream):
                for start in range(0, len(batch), _BATCH):
                    for row in batch.slice(start, _BATCH).to_pylist(maps_as_pydicts="strict"):
                        number += 1
                        yield Record(number, batch.nbytes // len(batch), partial(_record, row, batch.schema))
        except (pyarrow.ArrowException, OSError, UnicodeError, KeyError) as error:
            raise Refused(
                f"Cannot read {file.name} after row {number} ({first_line(error)}). Copy it again."
            ) from error


def _batches(stream: IO[bytes]) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    start = stream.read(6)
    stream.seek(0)
    if start.startswith(b"PAR1"):
        table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        has_long_rows = any(group.total_byte_size > _LONG_ROW * group.num_rows for group in groups)
        return table.iter_batches(1 if has_long_rows else _BATCH, use_threads=False)
    if start == b"ARROW1":
        whole = ipc.open_file(stream)
        return map(whole.get_batch, range(whole.num_record_batches))
    return iter(ipc.open_stream(stream))


def _record(row: dict[str, Any], schema: Any) -> dict[str, Any]:
    check_depth(row)
    return {field.name: _as_written(row[field.name], field.type) for field in schema}


def _as_written(value: Any, kind: Any) -> Any:
    """Undo what Arrow did to a value to give its column one type.

    Arrow either fills each object with nulls for the keys of the column's other objects, or stores it as JSON text.
    """
    if value is not None and getattr(kind, "extension_name", None) == "arrow.json":
        return parse(value)
    if isinstance(value, dict):
        kinds = {field.name: field.type for field in getattr(kind, "fields", ())}
        return {key: _as_written(each, kinds.get(key)) for key, each in value.items() if each is not None}
    if isinstance(value, list) and not (value and isinstance(value[0], int)):
        return [_as_written(each, getattr(kind, "value_type", None)) for each in value]
    if isinstance(value, datetime) and not value.tzinfo and value.time() == time():  # Arrow adds 00:00 to a date
        return value.date().isoformat()
    return str(value) if isinstance(value, date | time | Decimal) else value
