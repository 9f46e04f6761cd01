"""The coordinator's hands on a run's folder. Every call blocks, and they come one at a time."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from keepstep.ckpt import durable, lustre, manifest
from keepstep.ckpt.journal import Head, Journal, Record
from keepstep.ckpt.serial import Serial
from keepstep.config.policy import Interval, Policy
from keepstep.errors import CheckpointError, DamagedError, FencedError, InputError
from keepstep.events import log
from keepstep.events.types import Outcome, Steps
from keepstep.rules import actions, retention
from keepstep.rules.facts import Claimed, Fact, JournalLost, Stored
from keepstep.rules.memory import Memory
from keepstep.wire.messages import Checkpoint


class Store:
    def __init__(self, run: Path, policy: Policy, warn: Callable[[str], None]) -> None:
        self.run, self._warn = run, warn
        self._keep, self._keep_every = policy.keep, policy.keep_every
        self._stripe_count = policy.stripe_count
        self._journal = Journal(run)
        self._janitor = Serial()  # deleting can take minutes, and nothing waits for it

    def open(
        self, job_id: str | None = None, requeues: int = 0, heir_of: str | None = None
    ) -> tuple[Claimed, Memory]:
        """Takes the run over, and recalls what earlier allocations learnt."""

        def begin(head: Head) -> dict[str, Any]:
            before = head.record
            memory = before.memory.copy()
            memory.best_step = max(memory.best_step, self._last_logged_step(before.generation))
            if not (requeues and before.job_id in (job_id, heir_of)):
                memory.failures_in_a_row = 0  # a person started it again
            elif before.outcome is None:  # the supervisor died, so nobody counted this one
                memory.failures += 1
                memory.failures_in_a_row += 1
            quarantined = before.quarantined + self._strays(head)
            return {"memory": memory, "job_id": job_id, "quarantined": quarantined}

        try:
            record = self._journal.take_over(begin)
        except OSError as error:
            raise InputError(
                f"cannot use the run's folder: {durable.explain(error, self.run)}"
            ) from None
        if self._stripe_count:
            lustre.stripe(self.run, self._stripe_count, self._warn)
        return self._claimed(record), record.memory

    def keep_also(self, keep: int, keep_every: Interval | None) -> None:
        """What the trainer's own code asks to keep holds under a supervisor too."""
        self._keep, self._keep_every = max(self._keep, keep), self._keep_every or keep_every

    def perform(self, action: actions.StoreAction, answer: Callable[[Fact], None]) -> None:
        try:
            match action:
                case actions.Claim():
                    answer(self._claim(action.memory))
                case actions.Prepare():
                    self._prepare(action)
                    answer(Stored(action.checkpoint))
                case actions.Commit():
                    answer(Stored(action.checkpoint, committed=self._commit(action)))
                    self._retire()
                case actions.Quarantine():
                    self._quarantine(action)
                    answer(Stored(action.checkpoint.name))
                case actions.Discard():
                    self._discard(action.checkpoint)
        except FencedError as error:
            answer(JournalLost(str(error), fenced=True))
        except (OSError, CheckpointError) as error:
            reason = durable.explain(error, self.run) if isinstance(error, OSError) else str(error)
            match action:
                case actions.Claim():
                    answer(JournalLost(reason, fenced=False))
                case actions.Quarantine():
                    answer(Stored(action.checkpoint.name, reason))
                case actions.Prepare() | actions.Commit():
                    answer(Stored(action.checkpoint, reason))

    def close(self, end: actions.End) -> None:
        fields = {"outcome": end.outcome, "reason": end.reason, "memory": end.memory}
        try:
            self._journal.append("end", lambda _: fields)
        except FencedError:
            pass
        except OSError as error:
            self._warn(f"could not record the end of the run: {durable.explain(error, self.run)}")
        if end.outcome is not Outcome.REQUEUED:  # or else the next allocation sweeps
            self._janitor.finish().result()

    def _claim(self, memory: Memory) -> Claimed:
        fields = {"generation": self._journal.record.generation + 1, "memory": memory}
        return self._claimed(self._journal.append("begin", lambda _: fields))

    def _claimed(self, record: Record) -> Claimed:
        self._janitor.submit(self._sweep, record)
        return Claimed(record.generation, record.live, record.quarantined)

    def _prepare(self, prepare: actions.Prepare) -> None:
        folder = manifest.folder(self.run, prepare.checkpoint)
        folder.mkdir(parents=True)
        for name in manifest.shard_folders(prepare.world_size):
            (folder / name).mkdir()

    def _commit(self, commit: actions.Commit) -> Checkpoint:
        folder = manifest.folder(self.run, commit.checkpoint)
        written = manifest.Manifest(
            step=commit.step,
            generation=self._journal.record.generation,
            at=time.time(),
            world_size=len(commit.shards),
            contents=msgspec.json.decode(commit.contents, type=manifest.Contents),
            shards=commit.shards,
        )
        data = msgspec.json.encode(written) + b"\n"
        for name in manifest.shard_folders(written.world_size):
            durable.sync_folder(folder / name)
        durable.write_new(folder / manifest.FILE_NAME, data)
        for path in (folder, folder.parent, self.run):
            durable.sync_folder(path)
        new = manifest.describe(commit.checkpoint, written, data)
        self._journal.append(
            "commit", lambda head: {"live": (*head.record.live, new), "memory": commit.memory}
        )
        return new

    def _quarantine(self, quarantine: actions.Quarantine) -> None:
        bad = quarantine.checkpoint
        self._journal.append(
            "quarantine",
            lambda head: {
                "live": tuple(c for c in head.record.live if c.name != bad.name),
                "quarantined": (*head.record.quarantined, bad),
                "reason": quarantine.reason,
            },
        )

    def _retire(self) -> None:
        def kept(head: Head) -> dict[str, Any]:
            record = head.record
            return {
                "live": tuple(retention.retained(record.live, self._keep, self._keep_every)),
                "quarantined": tuple(retention.retained_in_quarantine(record.quarantined)),
            }

        before = self._journal.record
        if kept(Head(before, before.slot)) == {
            "live": before.live,
            "quarantined": before.quarantined,
        }:
            return
        try:
            after = self._journal.append("retire", kept)
        except OSError as error:
            self._warn(f"could not retire old checkpoints: {durable.explain(error, self.run)}")
            return
        for name in _names(before) - _names(after):
            self._janitor.submit(self._delete, name)

    def _discard(self, name: str) -> None:
        # A commit can fail after its record is in place, so a manifest is left for the next sweep.
        if not (manifest.folder(self.run, name) / manifest.FILE_NAME).exists():
            self._delete(name)  # at once: on a full disk, the next save needs the room

    def _sweep(self, record: Record) -> None:
        """What older generations left unlisted can never be committed now."""
        for path in (self.run / "checkpoints").glob("g*"):
            match = manifest.NAME.fullmatch(path.name)
            if match and int(match[1]) < record.generation and path.name not in _names(record):
                self._delete(path.name)

    def _delete(self, name: str) -> None:
        shutil.rmtree(manifest.folder(self.run, name), ignore_errors=True)

    def _strays(self, head: Head) -> tuple[Checkpoint, ...]:
        """Whole checkpoints that a damaged journal may have named. They are kept, but not used."""
        if head.slot and not head.void:
            return ()
        pattern = f"checkpoints/g*/{manifest.FILE_NAME}"
        paths = [
            p for p in sorted(self.run.glob(pattern)) if manifest.NAME.fullmatch(p.parent.name)
        ]
        if paths and not head.record.slot:
            raise DamagedError(
                f"{self.run} has checkpoints, but its journal is missing or damaged. It will not "
                f"start from step 0: put {self.run / 'journal'} back, or use a new folder"
            )
        for path in head.void:
            self._warn(f"{path} is torn or damaged, so the record before it counts")
        strays = []
        for path in paths:
            if (name := path.parent.name) not in _names(head.record):
                data = path.read_bytes()
                try:
                    strays.append(manifest.describe(name, manifest.parse(data, path), data))
                except DamagedError:
                    continue
                self._warn(f"no whole record names checkpoint {name}; it is kept in quarantine")
        return tuple(strays)

    def _last_logged_step(self, generation: int) -> int:
        """A supervisor that died could not record how far it got, but its log shows it."""
        path = log.path(self.run, generation)
        try:
            events = log.read_file(path, lambda _: None)
            return max((e.to_step for e in events if isinstance(e, Steps)), default=0)
        except InputError:
            return 0


def _names(record: Record) -> set[str]:
    return {checkpoint.name for checkpoint in record.live + record.quarantined}
