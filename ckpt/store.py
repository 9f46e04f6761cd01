"""The coordinator's hands on a run's folder. Every call blocks, and they come one at a time."""

import contextlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from keepstep.ckpt import catalog, durable, lustre, manifest, seeding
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
            live = before.live if before.names else seeding.adopt(self.run, before)
            quarantined = before.quarantined + (self._strays(head) if before.slot else ())
            return {"memory": memory, "job_id": job_id, "live": live, "quarantined": quarantined}

        seeding.refuse_checkpoint(self.run)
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

    def record_end(self, end: actions.End) -> None:
        fields = {"outcome": end.outcome, "reason": end.reason, "memory": end.memory}
        try:
            self._journal.append("end", lambda _: fields)
        except FencedError:
            pass
        except OSError as error:
            self._warn(f"could not record the end of the run: {durable.explain(error, self.run)}")
        except DamagedError as error:
            self._warn(f"could not record the end of the run: {error}")

    def close(self, end: actions.End) -> None:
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
        if (live := self._journal.record.live) and commit.step < live[-1].step:
            raise CheckpointError(
                f"{self.run} has a checkpoint of the later step {live[-1].step:,}, which this one "
                "would displace. Call restore() first, use a new folder, or go back with "
                "`keepstep checkpoints rollback`"
            )
        written = manifest.Manifest(
            step=commit.step,
            run_id=self._journal.record.run_id,
            generation=self._journal.record.generation,
            at=time.time(),
            world_size=len(commit.shards),
            contents=msgspec.json.decode(commit.contents, type=manifest.Contents),
            shards=commit.shards,
        )
        data = manifest.encode(written)
        for name in manifest.shard_folders(written.world_size):
            durable.sync_folder(folder / name)
        durable.write_new(folder / manifest.FILE_NAME, data)
        for path in (folder, folder.parent, self.run):
            durable.sync_folder(path)
        new = manifest.describe(commit.checkpoint, written, data)

        def add(head: Head) -> dict[str, Any]:
            # A claim that seemed lost may have been won.
            added = () if new.name in head.record.names else (new,)
            return {"live": head.record.live + added, "memory": commit.memory}

        self._journal.append("commit", add)
        return new

    def _quarantine(self, quarantine: actions.Quarantine) -> None:
        name, reason = quarantine.checkpoint.name, quarantine.reason

        def move(head: Head) -> dict[str, Any]:
            live = head.record.live  # which knows of pins made since the generation began
            bad = tuple(replace(c, note=reason) for c in live if c.name == name)
            return {
                "live": tuple(c for c in live if c.name != name),
                "quarantined": head.record.quarantined + bad,
                "reason": reason,
            }

        self._journal.append("quarantine", move)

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
        for name in before.names - after.names:
            self._janitor.submit(self._delete, name)

    def _discard(self, name: str) -> None:
        with contextlib.suppress(OSError, CheckpointError):
            if not self._journal.may_name(name):  # a commit can fail after its record is in place
                self._delete(name)  # at once: on a full disk, the next save needs the room

    def _sweep(self, record: Record) -> None:
        """What older generations left unlisted can never be committed now."""
        for draft in (self.run / "checkpoints").glob(f"{seeding.DRAFT}*"):  # of a killed `seed`
            shutil.rmtree(draft, ignore_errors=True)
        foreign = seeding.foreign(self.run, record)
        for path in foreign:
            self._warn(
                f"{path} comes from another run, and is not used. To start a run from it: "
                f"keepstep checkpoints seed {path} NEW_RUN"
            )
        for path in set((self.run / "checkpoints").glob("g*")).difference(foreign):
            match = manifest.NAME.fullmatch(path.name)
            if match and int(match[1]) < record.generation and path.name not in record.names:
                self._delete(path.name)

    def _delete(self, name: str) -> None:
        shutil.rmtree(manifest.folder(self.run, name), ignore_errors=True)

    def _strays(self, head: Head) -> tuple[Checkpoint, ...]:
        """Whole checkpoints that a damaged record may have named. They are kept, but not used."""
        if not head.void:
            return ()
        for path in head.void:
            self._warn(f"{path} is torn or damaged, so the record before it counts")
        strays = catalog.unlisted(self.run, head)
        for stray in strays:
            self._warn(
                f"no whole record names step {stray.step}, so it is kept in quarantine. "
                f"To use it: keepstep checkpoints rollback {self.run} {stray.name}"
            )
        return tuple(replace(stray, note="no whole record named it") for stray in strays)

    def _last_logged_step(self, generation: int) -> int:
        """A supervisor that died could not record how far it got, but its log shows it."""
        path = log.path(self.run, generation)
        try:
            events = log.read_file(path, lambda _: None)
            return max((e.to_step for e in events if isinstance(e, Steps)), default=0)
        except InputError:
            return 0
