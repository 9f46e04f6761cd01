"""Slurm's accounting records, from a file or from sacct, as one row for each attempt."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from keepstep.analyze.sacct import attempts, fields, live, table
from keepstep.errors import InputError
from keepstep.units import count

__all__ = ["Accounting", "parse", "query", "read"]

_MAX_WARNINGS = 10


@dataclass(frozen=True)
class Accounting:
    source: str
    attempts: pl.DataFrame  # see `attempts.fold`
    skipped_lines: int

    def of_jobs(self, job_ids: Sequence[str]) -> "Accounting":
        """An id names a job as sacct prints it, its raw id, or all of an array or het job."""
        ids = list(job_ids)
        chosen = self.attempts.filter(
            pl.col("job_id").is_in(ids)
            | pl.col("raw_id").is_in(ids)
            | pl.col("job_id").str.extract(r"^(\d+)").is_in(ids)
        )
        return Accounting(self.source, chosen, self.skipped_lines)

    def since(self, epoch_s: float) -> "Accounting":
        recent = self.attempts.filter(pl.col("end").is_null() | (pl.col("end") >= epoch_s))
        return Accounting(self.source, recent, self.skipped_lines)


def read(path: str, warn: Callable[[str], None], columns: Sequence[str] = ()) -> Accounting:
    """`-` is standard input. `columns` names the fields of a file that has no header."""
    if path == "-":
        return parse(sys.stdin.buffer.read(), "standard input", warn, columns)
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return parse(data, path, warn, columns)


def query(
    warn: Callable[[str], None],
    *,
    job_ids: Sequence[str] = (),
    since: float | None = None,
    timeout_s: float = 120,
) -> Accounting:
    return parse(live.dump(job_ids, since, timeout_s), "sacct", warn)


def parse(
    data: bytes, source: str, warn: Callable[[str], None], columns: Sequence[str] = ()
) -> Accounting:
    text_rows, torn = table.split(data, source, columns)
    rows, unreadable = fields.convert(text_rows, source)
    skipped = sorted(torn + unreadable)
    for line, why in skipped[:_MAX_WARNINGS]:
        warn(f"{source}, line {line}: skipped: {why}")
    if len(skipped) > _MAX_WARNINGS:
        warn(f"{source}: skipped {count(len(skipped) - _MAX_WARNINGS, 'more line')}")
    folded = attempts.fold(rows, lambda message: warn(f"{source}: {message}"))
    return Accounting(source, folded, len(skipped))
