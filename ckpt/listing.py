"""Many names in one message."""

from collections.abc import Sequence


def listing(names: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    more = [f"and {len(names) - most:,} more"] if len(names) > most else []
    return separator.join([*names[:most], *more])
