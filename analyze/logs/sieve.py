"""Reads a log in one streaming pass, and keeps the few lines that matter.

polars finds the lines that each rule matches, a block at a time. Long, steady stretches of step
lines and floods of one message are thinned, never next to a save, a restart or a rollback, so
Python sees few lines and memory follows the events of a run, not the size of its log.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import numpy.typing as npt
import polars as pl

from keepstep.config import log_lines
from keepstep.config.log_formats import Catalog, Kind, Mark, Role, Rule
from keepstep.errors import InputError

BLOCK_BYTES = 1 << 22
MAX_LINE_BYTES = 1 << 24
EXACT_LINES = 10_000  # of each rule; beyond them its lines are thinned
_PER_DOUBLING = 1500  # step lines kept each time that their number doubles, roughly
_EDGE_LINES = 300  # searched for a file's first and last time
# Rust's classes cover all of Unicode, which is slow, and not what `re.ASCII` does.
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", r"\s": "[[:space:]]", r"\b": r"(?-u:\b)"}

Rows = npt.NDArray[np.int64]


def native(pattern: str) -> str:
    """A Python pattern, as polars takes it."""
    return re.sub(r"\\.", lambda escape: _ASCII.get(escape[0], escape[0]), pattern)


def check(rules: Iterable[Rule]) -> None:
    for rule in rules:
        try:
            pl.Series([""]).str.contains(native(rule.regex.pattern))
        except pl.exceptions.PolarsError as error:
            why = re.search(r"\nerror: (.*)", str(error))
            raise InputError(
                f"{rule.origin}: {why[1] if why else 'the pattern is too large'}; patterns are "
                "matched in linear time, without look-around or backreferences"
            ) from None


def marks(chunks: Iterable[bytes], source: str, catalog: Catalog) -> list[Mark]:
    sieve, found = _Sieve(catalog), list[Mark]()
    first = last = None
    for lines, numbers in _blocks(chunks, source):
        if numbers[0] == 1:
            first = first or _clock(lines.head(_EDGE_LINES), numbers)
        last = _clock(lines.tail(_EDGE_LINES).reverse(), numbers[::-1]) or last
        found += sieve.sift(lines, numbers)
    for edge in (first, last):
        if edge:
            found.append(edge)
    return sorted(found, key=lambda mark: mark.line)


def _clock(lines: pl.Series, numbers: Rows) -> Mark | None:
    for line, number in zip(lines.str.slice(0, 300), numbers, strict=False):
        if stamp := log_lines.stamp(line, len(log_lines.prefix(line))):
            return Mark(Kind.CLOCK, at=stamp[0], clock=stamp[1], line=int(number))
    return None


def _blocks(chunks: Iterable[bytes], source: str) -> Iterator[tuple[pl.Series, Rows]]:
    """Lines without colours, and their numbers. A carriage return splits a line, uncounted."""
    rest, number = b"", 1
    for chunk in chunks:
        # A crash can leave a hole of zeros in a file.
        data = rest + (chunk.replace(b"\0", b"") if b"\0" in chunk else chunk)
        cut = data.rfind(b"\n") + 1
        cut = data.rfind(b"\r", cut) + 1 or cut
        if len(data) > MAX_LINE_BYTES and not re.search(b"[\r\n]", data[: MAX_LINE_BYTES + 1]):
            raise InputError(
                f"{source}, line {number}: is longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
            )
        rest = data[cut:]
        if cut:
            lines, numbers = _split(data, cut, number)
            number = int(numbers[-1])
            yield lines, numbers
    if rest:
        yield _split(rest, len(rest), number)


def _split(data: bytes, size: int, first: int) -> tuple[pl.Series, Rows]:
    try:
        text = pl.Series([data[:size]]).cast(pl.String)
    except pl.exceptions.PolarsError:
        text = pl.Series([data[:size].decode(errors="replace")])
    if b"\x1b" in data:
        text = text.str.replace_all(log_lines.COLOUR, "")
    lines = text.str.split("\n")[0]
    numbers = np.arange(first, first + lines.len())
    if b"\r" in data:
        parts = lines.str.split("\r")
        lines, numbers = parts.explode(), np.repeat(numbers, parts.list.len().to_numpy())
    return lines, numbers


class _Sieve:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._hints = list(dict.fromkeys(rule.hint for rule in catalog.rules if rule.hint))
        self._seen = Counter[Rule]()

    def sift(self, lines: pl.Series, numbers: Rows) -> Iterator[Mark]:
        matched = self._match(lines)
        kept = self._thin(lines, matched)
        if not kept:
            return
        rules = list(kept)
        rows = np.concatenate([kept[rule] for rule in rules])
        which = np.repeat(np.arange(len(rules)), [len(kept[rule]) for rule in rules])
        order = np.lexsort((which, rows))
        rows, read, clean = rows[order], self._catalog.read, log_lines.clean
        texts = lines.gather(rows).to_list()
        for index, text, line in zip(
            which[order].tolist(), texts, numbers[rows].tolist(), strict=True
        ):
            if mark := read(rules[index], clean(text)):
                mark.line = line
                yield mark

    def _match(self, lines: pl.Series) -> dict[Rule, Rows]:
        hits = lines.str.extract_many(self._hints, overlapping=True)
        counts = hits.list.len().to_numpy()
        rows = np.repeat(np.arange(lines.len()), counts)
        codes = (
            hits.filter(counts > 0).explode().cast(pl.Enum(self._hints)).to_physical().to_numpy()
        )
        holding = {"": np.arange(lines.len())}
        for code in np.flatnonzero(np.bincount(codes)).tolist() if len(rows) else []:
            own = rows[codes == code]
            holding[self._hints[code]] = own[np.diff(own, prepend=-1) > 0]
        # A line is one step of a format, and one fault, however many patterns it matches.
        claimed = defaultdict[object, npt.NDArray[np.bool_]](lambda: np.zeros(lines.len(), bool))
        matched = {}
        for rule in self._catalog.rules:
            if (rows := holding.get(rule.hint, rows[:0])).size:
                taken = claimed[rule.kind, rule.format and rule.format.name]
                rows = rows[~taken[rows]]
                fits = lines.gather(rows).str.contains(native(rule.regex.pattern))
                if (rows := rows[fits.to_numpy()]).size:
                    matched[rule], taken[rows] = rows, True
        return matched

    def _thin(self, lines: pl.Series, matched: dict[Rule, Rows]) -> dict[Rule, Rows]:
        self._seen.update({rule: len(rows) for rule, rows in matched.items()})
        crowded = [rule for rule in matched if self._seen[rule] > EXACT_LINES]
        if not crowded:
            return matched
        kept = dict(matched)
        events = _union(rows for rule, rows in matched.items() if _is_event(rule))
        for rule in crowded:
            if rule.kind is Kind.STEP:
                stride = self._seen[rule] // _PER_DOUBLING
                kept[rule] = _thin_steps(rule, lines, matched[rule], events, stride)
        steps = _union(rows for rule, rows in kept.items() if rule.kind is Kind.STEP)
        for rule in crowded:
            if rule.kind is Kind.FAULT or (rule.kind is not Kind.STEP and steps.size):
                fences = steps if _is_event(rule) and steps.size else _union((steps, events))
                stretch = np.searchsorted(fences, matched[rule])
                is_edge = (np.diff(stretch, prepend=-1) != 0) | (np.diff(stretch, append=-1) != 0)
                kept[rule] = matched[rule][is_edge]
        return kept


def _is_event(rule: Rule) -> bool:
    if rule.signature:
        return rule.signature.role is Role.VERDICT
    return rule.kind is not Kind.STEP


def _union(parts: Iterable[Rows]) -> Rows:
    return np.sort(np.concatenate([np.empty(0, np.int64), *parts]))


def _thin_steps(rule: Rule, lines: pl.Series, rows: Rows, events: Rows, stride: int) -> Rows:
    group = rule.regex.groupindex.get("step") or rule.regex.groupindex["next_step"]
    texts = lines.gather(rows).str.extract(native(rule.regex.pattern), group)
    steps = texts.str.replace_all(",", "", literal=True).cast(pl.Int64, strict=False)
    steps_seen = steps.fill_null(0).to_numpy()
    if np.count_nonzero(np.diff(steps_seen) < 0) > 20 + len(rows) // 100:
        # Many ranks print their steps, out of turn. One of them will do.
        speakers = lines.gather(rows).str.extract(native(log_lines.PREFIX), 0)
        is_first = (speakers == speakers.min()).to_numpy()
        rows, steps_seen = rows[is_first], steps_seen[is_first]
    is_new = np.diff(steps_seen, prepend=-1) != 0
    is_new |= np.diff(np.searchsorted(events, rows), prepend=-1) != 0
    rows, steps_seen = rows[is_new], steps_seen[is_new]
    moves = np.diff(steps_seen)
    is_break = (moves < 0) | (np.diff(np.searchsorted(events, rows)) > 0)
    keep = np.arange(len(rows)) % stride == 0
    keep[:-1] |= is_break
    keep[1:] |= is_break
    keep[2:] |= moves[:-1] < 0  # two lines show the logging interval
    keep[-1] = True
    return np.asarray(rows[keep])
