"""One save, from the first rank's snapshot to the commit."""

from collections import deque

from msgspec.structs import replace

from keepstep.rules.actions import Action, Commit, Prepare, Tell
from keepstep.rules.facts import Stored
from keepstep.rules.memory import Memory
from keepstep.wire.messages import PIECE, Checkpoint, Receipt, Snapshot, Write


def checkpoint_name(generation: int, step: int, repeat: int = 0) -> str:
    """No name is used twice, so no committed byte is ever overwritten."""
    return f"g{generation:06d}-s{step:09d}" + (f"-{repeat}" if repeat else "")


class Save:
    """It ends only once every rank has answered, even if one failed: then all buffers are free."""

    def __init__(
        self, name: str, first: Snapshot, world_size: int, max_writers: int | None, memory: Memory
    ) -> None:
        self.name, self.step, self._generation = name, first.step, first.generation
        self._world_size, self._memory = world_size, memory
        self._max_writers = min(filter(None, (max_writers, first.max_writers, world_size)))
        self.snapshots: dict[int, Snapshot] = {}
        self._receipts: dict[int, Receipt] = {}
        self._queue: deque[int] = deque()
        self._digests: dict[str, int] = {}  # of the first receipt
        self._piece_digests: dict[str, int] = {}
        self._uneven: set[str] = set()
        self._prepared = False
        self.copied_at: float | None = None
        self.committing = False
        self.committed: Checkpoint | None = None
        self.error = ""
        self.ended = False

    @property
    def blocking_s(self) -> float:
        """Once the receipts are in, it includes training's wait for an overlapped copy."""
        waited_s = max((receipt.waited_s for receipt in self._receipts.values()), default=0.0)
        return max(snapshot.blocking_s for snapshot in self.snapshots.values()) + waited_s

    @property
    def write_s(self) -> float:
        return max(receipt.write_s for receipt in self._receipts.values())

    @property
    def unwritten(self) -> list[int]:
        return [
            r for r in range(self._world_size) if r not in self._receipts and r not in self._queue
        ]

    def snapshot(self, snapshot: Snapshot, now_s: float) -> list[Action]:
        self.snapshots[snapshot.rank] = snapshot
        actions: list[Action] = []
        if len(self.snapshots) == 1:
            actions.append(Prepare(self.name, self._world_size))
        if len(self.snapshots) == self._world_size:
            self.copied_at = now_s
            self.error = self.error or self._compare_replicas()
        return actions + self._start_writing()

    def stored(self, stored: Stored) -> list[Action]:
        self.error = self.error or stored.error
        if self.committing:
            self.committing, self.committed, self.ended = False, stored.committed, True
            return []
        self._prepared = True
        return self._start_writing()

    def receipt(self, receipt: Receipt) -> list[Action]:
        if receipt.step != self.step or receipt.rank in self._receipts:
            return []
        self._note_uneven(receipt.digests)
        self._receipts[receipt.rank] = replace(receipt, digests={})
        if receipt.shard is None:
            self.error = self.error or f"rank {receipt.rank}: {receipt.error}"
        if self._queue:
            return [Tell(Write(self._generation, self.name, (self._queue.popleft(),)))]
        if len(self._receipts) < self._world_size:
            return []
        if self.error:
            self.ended = True
            return []
        self.committing = True
        first, *others = (r.shard for _, r in sorted(self._receipts.items()) if r.shard)
        shards = (replace(first, uneven=tuple(sorted(self._uneven))), *others)
        memory = self._memory.copy()
        note_commit(memory, self.step)
        return [Commit(self.name, self.step, shards, self.snapshots[0].contents, memory)]

    def _note_uneven(self, digests: dict[str, int]) -> None:
        whole = {name: digest for name, digest in digests.items() if PIECE not in name}
        if not self._receipts:
            self._digests = whole
        self._uneven.update(name for name, _ in whole.items() ^ self._digests.items())
        for name in digests.keys() - whole.keys():
            if self._piece_digests.setdefault(name, digests[name]) != digests[name]:
                self._uneven.add(name.rpartition(PIECE)[0])

    def _start_writing(self) -> list[Action]:
        # Writing waits for the last copy, with which it would compete for memory bandwidth.
        if not self._prepared or self.copied_at is None:
            return []
        if self.error:
            self.ended = True
            return []
        if self._max_writers == self._world_size:
            return [Tell(Write(self._generation, self.name))]
        self._queue = deque(range(self._max_writers, self._world_size))
        return [Tell(Write(self._generation, self.name, tuple(range(self._max_writers))))]

    def _compare_replicas(self) -> str:
        # A rank whose copy failed has no sample; its receipt will say why.
        samples = {s.replicas_xxh3: r for r, s in sorted(self.snapshots.items(), reverse=True)}
        samples.pop("", None)
        if len(samples) < 2:
            return ""
        one, other = sorted(samples.values())[:2]
        return (
            f"replicated state differs between rank {one} and rank {other}, so it cannot be "
            "stored once. Move what differs from `replicated` to `state`; if DDP's replicas "
            "are meant to differ, pass find_replicas=False"
        )


def note_commit(memory: Memory, step: int) -> None:
    """Only a checkpoint beyond all earlier ones renews the restart budget."""
    memory.best_step = max(memory.best_step, step)
    if step > memory.best_committed_step:
        memory.best_committed_step, memory.failures_in_a_row = step, 0
