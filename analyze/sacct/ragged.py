"""Puts together the sacct records whose names or comments hold the delimiter or a newline."""

import re
from collections.abc import Sequence

from keepstep.analyze.sacct.columns import FREE_TEXT, SHAPES

# Far above any real record; they bound the work on a file that is something else.
_MAX_LINES = 200
_MAX_EXTRA_FIELDS = 200
_SHAPES = {name: re.compile(shape) for name, shape in SHAPES.items()}


def mend(
    lines: Sequence[str], first_line: int, names: Sequence[str], delimiter: str
) -> tuple[list[tuple[int, list[str]]], list[tuple[int, str]]]:
    """(line, fields) of each record in `lines`, and (line, why) of each line that is in none."""
    records: list[tuple[int, list[str]]] = []
    torn: list[tuple[int, str]] = []
    index = record_end = 0
    while index < len(lines):
        line = lines[index]
        if found := _record_at(lines, index, names, delimiter):
            records.append((first_line + index, found[0]))
            index = record_end = index + found[1]
            continue
        is_open = records and index == record_end and names[-1] in FREE_TEXT and records[-1][1][-1]
        if is_open and delimiter not in line:
            records[-1][1][-1] += "\n" + line
            record_end += 1
        elif line.replace(delimiter, "").strip():
            width = line.count(delimiter) + 1
            torn.append((first_line + index, f"expected {len(names)} fields and found {width}"))
        index += 1
    return records, torn


def _record_at(
    lines: Sequence[str], index: int, names: Sequence[str], delimiter: str
) -> tuple[list[str], int] | None:
    """The fields of the record that starts at `index`, and how many lines it takes."""
    fields = lines[index].split(delimiter)
    if len(fields) == len(names):
        return fields, 1
    if len(fields) == 1 and names[0] not in FREE_TEXT:
        return None
    for taken, following in enumerate([*lines[index + 1 : index + _MAX_LINES], None], 1):
        if aligned := _align(fields, names, delimiter):
            return aligned, taken
        if following is None or len(fields) > len(names) + _MAX_EXTRA_FIELDS:
            break
        more = following.split(delimiter)
        if _align(more, names, delimiter):
            break  # a whole record in its own right, so the one before it is torn
        fields = [*fields[:-1], f"{fields[-1]}\n{more[0]}", *more[1:]]
    return None


def _align(fields: Sequence[str], names: Sequence[str], delimiter: str) -> list[str] | None:
    """Gives the surplus fields to free-text columns, so that the others all have their shape."""
    surplus = len(fields) - len(names)
    if not 0 <= surplus <= _MAX_EXTRA_FIELDS:
        return None
    # For each amount of surplus used so far, one reading of the columns so far.
    readings: dict[int, list[str]] = {0: []}
    for column, name in enumerate(names):
        if name in FREE_TEXT:
            least = min(readings)
            readings = {
                used: [*readings[used], fields[column + used]]
                if used in readings
                else [*readings[least], delimiter.join(fields[column + least : column + used + 1])]
                for used in range(least, surplus + 1)
            }
        else:
            readings = {
                used: [*reading, fields[column + used]]
                for used, reading in readings.items()
                if _fits(name, fields[column + used])
            }
            if not readings:
                return None
    return readings.get(surplus)


def _fits(name: str, value: str) -> bool:
    if "\n" in value:
        return False
    if not name:  # after a trailing delimiter
        return not value
    return name not in _SHAPES or _SHAPES[name].fullmatch(value) is not None
