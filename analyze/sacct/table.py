"""Splits the bytes of a sacct dump into a table of text, and lists the lines that fit no row.

Lines with the right number of fields, which is nearly all of them, go to polars in one piece.
Only the others are handled one by one, in `ragged`.
"""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import polars as pl

from keepstep.analyze.sacct import ragged
from keepstep.analyze.sacct.columns import ADVICE, FREE_TEXT, USED
from keepstep.errors import InputError

_UNIT_SEPARATOR = b"\x1f"
_HEADER_WITHIN_LINES = 50  # a pasted prompt or a title may stand above it
_MAX_HEADER_BYTES = 1 << 16
_LINES_AT_ONCE = 1 << 14
_NAME = re.compile(r"\w+")

_Indices = npt.NDArray[np.intp]


@dataclass(frozen=True)
class _Layout:
    names: list[str]
    delimiter: bytes
    header_lines: int


def split(
    data: bytes, source: str, columns: Sequence[str] = ()
) -> tuple[pl.DataFrame, list[tuple[int, str]]]:
    """A `line` column and one text column for each known field; then (line, why) of the rest."""
    data = _plain(data, source)
    layout = _find_layout(data, source, columns)
    data, delimiter = _with_one_byte_delimiter(data, layout.delimiter, source)
    used = {name: layout.names.index(name) for name in USED if name in layout.names}

    bounds, field_counts = _measure(data, delimiter)
    regular = field_counts == len(layout.names)
    if layout.names[-1] in FREE_TEXT:
        # A whole-looking record may go on in the line below.
        regular[:-1] &= regular[1:].copy()
    irregular = ~regular
    regular[: layout.header_lines] = irregular[: layout.header_lines] = False

    mended: list[tuple[int, list[str]]] = []
    skipped: list[tuple[int, str]] = []
    for first, stop in _stretches(irregular):
        lines = data[bounds[first] : bounds[stop] - 1].decode(errors="replace").split("\n")
        records, torn = ragged.mend(lines, first + 1, layout.names, delimiter.decode())
        mended += records
        skipped += torn

    schema = pl.Schema({"line": pl.Int64(), **dict.fromkeys(used, pl.String())})
    picked = [(line, *(record[i] for i in used.values())) for line, record in mended]
    rows = pl.DataFrame(picked, schema, orient="row")
    if regular.any():
        view = memoryview(data)
        body = b"".join(view[bounds[first] : bounds[stop]] for first, stop in _stretches(regular))
        bulk = _read(body, delimiter, len(layout.names), used)
        bulk.insert_column(0, pl.Series("line", np.flatnonzero(regular) + 1, pl.Int64))
        rows = pl.concat([bulk, rows]).sort("line") if mended else bulk
    return rows, skipped


def _plain(data: bytes, source: str) -> bytes:
    """UTF-8 with Unix line ends, the last line included."""
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{source}: the gzip data is damaged ({error})") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    if b"\r" in data:
        data = re.sub(rb"\r+\n", b"\n", data) if b"\n" in data else data.replace(b"\r", b"\n")
    return data if data.endswith(b"\n") else data + b"\n"


def _find_layout(data: bytes, source: str, columns: Sequence[str]) -> _Layout:
    head = data[:_MAX_HEADER_BYTES].decode(errors="replace")
    if not head.strip():
        raise InputError(f"{source}: is empty; save the output of: {ADVICE}")
    if head.lstrip().startswith("{"):
        raise InputError(f"{source}, line 1: JSON is not read; save the output of: {ADVICE}")
    lines = head.split("\n")[:_HEADER_WITHIN_LINES]
    for number, line in enumerate(lines, 1):
        if layout := _as_header(line, number, source):
            return _checked(layout, f"{source}, line {number}: the header")
    if not columns:
        raise InputError(
            f"{source}, line 1: found no header with a JobID column; name the columns with "
            f"--columns, or save the output of: {ADVICE}"
        )
    delimiter = "\x1f" if "\x1f" in head else "|"
    names = [re.sub(r"%.*", "", name).strip().lower() for name in columns]
    records = [line for line in lines if delimiter in line]
    if records and all(r.endswith(delimiter) and r.count(delimiter) != len(names) - 1
                       for r in records):
        names.append("")  # --parsable ends each record with the delimiter
    return _checked(_Layout(names, delimiter.encode(), 0), f"{source}: --columns")


def _as_header(line: str, number: int, source: str) -> _Layout | None:
    bare = line.replace('"', "").lower()
    words = _NAME.findall(bare)
    if not {"jobid", "jobidraw"} & set(words) or "sacct" in words:
        return None
    gaps = {gap.strip(" ") for gap in _NAME.split(bare)[1:-1]}
    if gaps == {""}:
        raise InputError(
            f"{source}, line {number}: fixed-width output is not read; "
            f"save the output of: {ADVICE}"
        )
    delimiter = min(gaps - {""}, key=len, default="|")
    names = [name.strip() for name in bare.split(delimiter)]
    if not {"jobid", "jobidraw"} & set(names):
        return None
    return _Layout(names, delimiter.encode(), number)


def _checked(layout: _Layout, where: str) -> _Layout:
    for needed, names in (("JobID", {"jobid", "jobidraw"}), ("State", {"state"})):
        if not names & set(layout.names):
            raise InputError(f"{where} has no {needed} column; save the output of: {ADVICE}")
    return layout


def _with_one_byte_delimiter(data: bytes, delimiter: bytes, source: str) -> tuple[bytes, bytes]:
    # sacct never quotes. A spreadsheet does, and saves with one of these.
    if (delimiter in (b",", b";", b"\t") and b'"' in data) or data.startswith(b'"'):
        text = io.StringIO(data.decode(errors="replace"), newline="")
        reader = csv.reader(text, delimiter=delimiter.decode()[0])
        try:
            return "".join("\x1f".join(row) + "\n" for row in reader).encode(), _UNIT_SEPARATOR
        except csv.Error as error:
            raise InputError(f"{source}, line {reader.line_num}: {error}") from None
    if len(delimiter) > 1:
        return data.replace(delimiter, _UNIT_SEPARATOR), _UNIT_SEPARATOR
    return data, delimiter


def _measure(data: bytes, delimiter: bytes) -> tuple[_Indices, _Indices]:
    """Where each line starts (and the last ends), and how many fields it has."""
    array = np.frombuffer(data, np.uint8)
    bounds = np.concatenate(([0], np.flatnonzero(array == ord("\n")) + 1))
    counts = []
    for first in range(0, len(bounds) - 1, _LINES_AT_ONCE):
        edges = bounds[first : first + _LINES_AT_ONCE + 1]
        places = np.flatnonzero(array[edges[0] : edges[-1]] == ord(delimiter))
        counts.append(np.diff(np.searchsorted(places, edges - edges[0])) + 1)
    return bounds, np.concatenate(counts)


def _stretches(mask: npt.NDArray[np.bool_]) -> list[list[int]]:
    """[first, stop) of each unbroken stretch of true values."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    stretches: list[list[int]] = edges.reshape(-1, 2).tolist()
    return stretches


def _read(body: bytes, delimiter: bytes, width: int, used: dict[str, int]) -> pl.DataFrame:
    frame = pl.scan_csv(
        body,
        has_header=False,
        separator=delimiter.decode(),
        quote_char=None,
        schema={f"field{i}": pl.String for i in range(width)},
        encoding="utf8-lossy",
    )
    return frame.select(pl.col(f"field{i}").alias(name) for name, i in used.items()).collect()
