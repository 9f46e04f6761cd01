"""Fills arrays from the pieces that the shards hold, reading only the rows that they need."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keepstep.ckpt import arrays, shard
from keepstep.ckpt.arrays import Array, Slices
from keepstep.ckpt.reader import Reader, Span
from keepstep.ckpt.shard import Box, Scope, Spec
from keepstep.errors import DamagedError

_STAGING_BYTES = 64 << 20


@dataclass
class _Staged:
    """Rows that need more than a plain copy: a GPU's, or those of a strided or narrower array."""

    array: Array
    rank: int
    at: int
    rows_shape: tuple[int, ...]  # in bytes: the last dimension is the item's size
    source: Slices
    target: Slices


def gather(reader: Reader, targets: Mapping[str, Array], own: int, sources: Sequence[int]) -> Any:
    """Per-rank arrays come from shard `own`, and the others from it and from `sources`.

    Returns the skeleton of shard `own`.
    """
    at, end = reader.header(own).entries[shard.STATE].data_offsets
    skeleton = np.empty(end - at, np.uint8)
    spans = [Span(own, at, end - at, skeleton.ctypes.data)]
    staged: list[_Staged] = []
    found = dict.fromkeys(targets, 0)
    for rank in (own, *sources):
        header = reader.header(rank)
        layout, offsets = header.index.layout, header.index.offsets
        for name, entry in header.entries.items():
            array, spec = targets.get(name), layout.get(name)
            if array is None or not isinstance(spec, Spec):
                continue
            if spec.scope is Scope.RANK and rank != own:
                continue
            at, end = entry.data_offsets
            piece_shape, wanted = entry.shape[: len(spec.shape)], array.spec
            if (spec.dtype, spec.itemsize, spec.shape, end - at) != (
                wanted.dtype,
                wanted.itemsize,
                wanted.shape,
                math.prod(piece_shape) * spec.itemsize,
            ):
                raise DamagedError(f"{reader.folder}: its shards disagree about {name}")
            if array.address and wanted.part is None and piece_shape == wanted.shape:
                spans.append(Span(rank, at, end - at, array.address))
                found[name] += end - at
            elif end > at:
                piece = Box(offsets.get(name, (0,) * len(piece_shape)), piece_shape)
                found[name] += _plan(array, piece, rank, at, spans, staged)
    for name, array in targets.items():
        if found[name] != array.spec.size_bytes:
            raise DamagedError(
                f"{reader.folder}: its shards hold {found[name]:,} bytes of {name}, "
                f"which has {array.spec.size_bytes:,}"
            )
    reader.read(spans)
    _read_staged(reader, staged)
    return json.loads(skeleton.tobytes())


def _plan(
    array: Array, piece: Box, rank: int, at: int, spans: list[Span], staged: list[_Staged]
) -> int:
    """Returns how many of the array's bytes this piece gives."""
    box, itemsize = array.spec.box, array.spec.itemsize
    if not box.shape:
        staged.append(_Staged(array, rank, at, (itemsize,), (), ()))
        return itemsize
    starts = [max(pair) for pair in zip(box.offset, piece.offset, strict=True)]
    ends = [min(pair) for pair in zip(_ends(box), _ends(piece), strict=True)]
    if any(start >= end for start, end in zip(starts, ends, strict=True)):
        return 0
    row_bytes = math.prod(piece.shape[1:]) * itemsize
    if array.address and (box.offset[1:], box.shape[1:]) == (piece.offset[1:], piece.shape[1:]):
        source = at + (starts[0] - piece.offset[0]) * row_bytes
        address = array.address + (starts[0] - box.offset[0]) * row_bytes
        spans.append(Span(rank, source, (ends[0] - starts[0]) * row_bytes, address))
    else:
        rows_at_once = max(1, _STAGING_BYTES // row_bytes)
        for first in range(starts[0], ends[0], rows_at_once):
            last = min(ends[0], first + rows_at_once)
            low, high = [first, *starts[1:]], [last, *ends[1:]]
            staged.append(
                _Staged(
                    array,
                    rank,
                    at + (first - piece.offset[0]) * row_bytes,
                    (last - first, *piece.shape[1:], itemsize),
                    _slices(low, high, (first, *piece.offset[1:])),
                    _slices(low, high, box.offset),
                )
            )
    return math.prod(end - start for start, end in zip(starts, ends, strict=True)) * itemsize


def _ends(box: Box) -> list[int]:
    return [start + size for start, size in zip(box.offset, box.shape, strict=True)]


def _slices(starts: Iterable[int], ends: Iterable[int], origin: Iterable[int]) -> Slices:
    return tuple(slice(s - o, e - o) for s, e, o in zip(starts, ends, origin, strict=True))


def _read_staged(reader: Reader, staged: list[_Staged]) -> None:
    staged.reverse()
    while staged:
        batch, size_bytes = [], 0
        while staged and size_bytes < _STAGING_BYTES:
            item = staged.pop()
            batch.append((item, np.empty(item.rows_shape, np.uint8)))
            size_bytes += batch[-1][1].size
        reader.read(Span(item.rank, item.at, rows.size, rows.ctypes.data) for item, rows in batch)
        for item, rows in batch:
            data = np.ascontiguousarray(rows[item.source]).reshape(-1)
            arrays.copy_in(item.array, item.target, data)
