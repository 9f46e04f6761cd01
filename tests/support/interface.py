"""Holds what the product offers against tests/interface.txt."""

import textwrap
from collections import defaultdict
from pathlib import Path

import pytest

LISTING = Path(__file__).parents[1] / "interface.txt"


def compare(section, offered):
    """`offered` holds pairs of an owner and a name."""
    text = LISTING.read_text().partition(f"\n[{section}]\n")[2]
    lines = (line.partition(": ") for line in text.partition("\n\n[")[0].splitlines())
    listed = {(o, name) for o, _, names in lines if o[:1] != "#" for name in names.split()}
    if gone := listed - offered:
        pytest.fail(
            f"A released name has gone or changed, and users rely on it. Restore:\n{show(gone)}"
        )
    if new := offered - listed:
        pytest.fail(
            "These would become public for good. If that is meant, add them under "
            f"[{section}] in tests/interface.txt:\n{show(new)}"
        )


def show(pairs):
    names = defaultdict(list)
    for owner, name in sorted(pairs):
        names[owner].append(name)
    return "\n".join(
        f"{owner}: {line}"
        for owner, own in names.items()
        for line in textwrap.wrap(" ".join(own), 98 - len(owner), break_on_hyphens=False)
    )


def keys(owner, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(f"{owner}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield owner, key
            yield from keys(f"{owner}.{key}", item)
