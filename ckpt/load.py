"""One rank's restore: check that the checkpoint fits, read it verified, and only then apply it."""

from pathlib import Path
from typing import Any

import msgspec

from keepstep.ckpt import arrays, manifest
from keepstep.ckpt.arrays import Array
from keepstep.ckpt.gather import gather
from keepstep.ckpt.narration import warn
from keepstep.ckpt.reader import Reader
from keepstep.ckpt.rebuild import Rebuild
from keepstep.ckpt.settings import Labels
from keepstep.ckpt.shard import OWN_PREFIX, Index, Layout, Spec
from keepstep.ckpt.tree import Capture, State
from keepstep.errors import MismatchError
from keepstep.wire.messages import Checkpoint

_NAMED_DIFFERENCES = 5


class Loaded:
    """A checkpoint that this rank has verified.

    Large arrays are read straight into the live ones, so that a restore needs no second copy. If
    another rank then finds damage, an older checkpoint writes over them all again.
    """

    def __init__(
        self, run: Path, checkpoint: Checkpoint, state: State, labels: Labels, rank: int, size: int
    ) -> None:
        self._state, self._live = state, Capture(state, saving=False)
        with Reader(manifest.folder(run, checkpoint.name), checkpoint.manifest_xxh3) as reader:
            where = f"checkpoint {reader.folder}"
            if (saved_size := reader.manifest.world_size) != size:
                raise MismatchError(
                    f"{where} has world size {saved_size}, and this run has world size {size}"
                )
            _check_code(reader.manifest.contents.code_version, labels, where, rank)
            index = reader.header(rank).index
            if differences := _differences(index, self._live.layout, state.began):
                more = len(differences) - _NAMED_DIFFERENCES
                listed = "; ".join(differences[:_NAMED_DIFFERENCES])
                listed += f"; and {more:,} more" if more > 0 else ""
                raise MismatchError(f"{where} has another layout on rank {rank}: {listed}")
            self._arrays = _targets(index.layout, self._live)
            self._skeleton = gather(reader, self._arrays, rank, index.sources)

    def apply(self) -> None:
        rebuild = Rebuild(self._state, self._live, self._arrays)
        for name in self._state.entries:
            if name in self._skeleton:
                rebuild.entry(name, self._skeleton[name])


def _check_code(saved: str | None, labels: Labels, where: str, rank: int) -> None:
    if saved == labels.code_version:
        return
    change = f"{where} has code version {saved!r}, and this run has {labels.code_version!r}"
    if not labels.allow_code_change:
        raise MismatchError(
            f"{change}. To resume anyway, pass --allow-code-change or allow_code_change=True"
        )
    if rank == 0:
        warn(f"{change}; resuming, as allowed")


def _differences(index: Index, live: Layout, began: Layout) -> list[str]:
    """State may grow, as an optimizer's does. What was there at `attach` must not have changed."""
    saved, found = index.layout, []
    for name in {**saved, **live, **index.began}:
        now, then = live.get(name), saved.get(name)
        if now == then or name.startswith(OWN_PREFIX) or _same(now, then):
            continue
        first = index.began.get(name, then)
        if not _same(began.get(name), first):
            was, is_ = first or then or "absent", began.get(name) or now or "absent"
            found.append(f"{name} was {was} and is now {is_}")
    return found


def _same(one: Spec | str | None, other: Spec | str | None) -> bool:
    """A tensor may have moved to another device."""
    if (
        isinstance(one, Spec)
        and isinstance(other, Spec)
        and "numpy" not in (one.library, other.library)
    ):
        return msgspec.structs.replace(one, library=other.library) == other
    return one == other


def _targets(saved: Layout, live: Capture) -> dict[str, Array]:
    """Where each stored array goes: into the live one if that fits, or else into a new one."""
    targets: dict[str, Array] = {}
    taken: set[object] = set()
    templates: dict[str, Any] | None = None
    for name, spec in saved.items():
        if isinstance(spec, str):
            continue
        array = live.named.get(name)
        if array and _fits(array, spec, live) and not (array.identity in taken and spec.size_bytes):
            taken.add(array.identity)
            targets[name] = array
            continue
        if templates is None:
            templates = {
                f"{owner}.{start}": like
                for owner, stateful in live.objects.items()
                for start, like in stateful.templates().items()
            }
        like = array.value if array else templates.get(name.rpartition(".")[0])
        targets[name] = arrays.allocate(spec, name, like)
    return targets


def _fits(array: Array, spec: Spec, live: Capture) -> bool:
    # An object gets NumPy arrays of its own, since its `load_state_dict` may clear the old ones.
    in_reach = spec.library != "numpy" or array.identity in live.held
    return in_reach and array.writable and (array.spec == spec or _same(array.spec, spec))
