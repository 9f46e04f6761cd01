"""The arguments that `attach` and `Checkpointer` share, checked."""

import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keepstep.ckpt.load import Labels
from keepstep.config.policy import Interval, Policy
from keepstep.errors import InputError

Directory = str | os.PathLike[str]


def labels(
    code_version: object, lineage: Mapping[str, object] | None, allow_code_change: bool
) -> Labels:
    if lineage is not None and not isinstance(lineage, Mapping):
        raise InputError(f"lineage is {lineage!r}, and must be a dict, such as {{'data': 'v3'}}")
    return Labels(
        code_version=None if code_version is None else str(code_version),
        lineage={str(name): str(value) for name, value in (lineage or {}).items()},
        allow_code_change=allow_code_change or bool(os.environ.get("KEEPSTEP_ALLOW_CODE_CHANGE")),
    )


def policy(interval: str | float | None, keep: int, keep_every: str | float | None) -> Policy:
    return Policy(
        interval=Interval() if interval is None else Interval.parse(interval),
        keep=keep,
        keep_every=None if keep_every is None else Interval.parse(keep_every),
        watchdog=False,  # nothing could restart the ranks
    )


def folder(directory: Directory) -> Path:
    """Absolute, since the trainer may change its working directory."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise InputError(f"the directory is {directory!r}, and must be a path")
    return Path(directory).expanduser().resolve()


def whole(name: str, value: Any) -> int:
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else value
        if operator.index(number) >= 0:
            return operator.index(number)
    except TypeError:
        pass
    raise InputError(f"{name} is {value!r}, and must be a whole number, 0 or more")
