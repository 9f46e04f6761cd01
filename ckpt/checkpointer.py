"""Checkpoints alone, for people who keep their own loop."""

from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from keepstep.ckpt import process, settings
from keepstep.ckpt.session import Session, refusing_bad_arguments
from keepstep.ckpt.tree import State
from keepstep.ckpt.world import supervisor_run
from keepstep.config.policy import MIN_KEEP
from keepstep.errors import CheckpointError, InputError, RunError
from keepstep.rules.training import MAX_FAILED_SAVES


class Checkpointer:
    """All ranks make the same calls, in the same order."""

    def __init__(
        self,
        directory: settings.Directory,
        state: Mapping[str, Any] | None = None,
        replicated: Mapping[str, Any] | None = None,
        comm: Any = None,
        overlap: bool = False,
        *,
        code_version: str | None = None,
        lineage: Mapping[str, object] | None = None,
        allow_code_change: bool = False,
        reshard: bool = False,
        find_replicas: bool = True,
        keep: int = MIN_KEEP,
        keep_every: str | float | None = None,
        max_writers: int | None = None,
        stripe_count: int | None = None,
    ) -> None:
        folder = settings.folder(directory)
        supervised = folder == supervisor_run()
        with refusing_bad_arguments(supervised=supervised):
            held = State(state, replicated, find_replicas=find_replicas)
            labels = settings.labels(code_version, lineage, allow_code_change, reshard)
            policy = settings.policy(
                keep=keep, keep_every=keep_every, max_writers=max_writers, stripe_count=stripe_count
            )
        own = None if supervised else folder
        self._session = Session(
            own, held, settings.Settings(labels, policy, comm, overlap), paced=False
        )
        self._step = 0
        self._unchecked = self._closed = False
        self._cancel_exit_hook = process.on_exit(self.close)

    def restore(self) -> int | None:
        """Loads the newest checkpoint that every rank verifies. None if there never was one."""
        self._settle()
        step = self._session.restore()
        self._step = step or 0
        self._session.saver.prepare(self._session.layout)  # sooner, it would slow the restore
        return step

    def save(self, step: int) -> None:
        """Returns once the state may change again. A failed save warns; three in a row raise."""
        step = settings.whole("step", step)
        if step < self._step:
            raise InputError(
                f"cannot save step {step:,} after step {self._step:,}: "
                "a restore takes the last save for the furthest"
            )
        link = self._open().link
        self._session.save(step)
        self._step, self._unchecked = step, True
        if len(errors := link.save_errors) >= MAX_FAILED_SAVES:
            raise CheckpointError(f"{len(errors)} saves in a row failed: {errors[-1]}")

    def wait(self) -> None:
        """Returns once the last save is committed, and raises if it failed."""
        self._settle()
        unchecked, self._unchecked = self._unchecked, False
        if unchecked and (errors := self._session.link.save_errors):
            raise CheckpointError(f"the save of step {self._step:,} failed: {errors[-1]}")

    def close(self) -> None:
        """Waits like `wait`. Leaving the with block does this."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._closed:
            return
        try:
            if error is None:
                self._session.leave(self._step)
                self.wait()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._closed = True
            self._cancel_exit_hook()
            self._session.close(error)

    def _open(self) -> Session:
        if self._closed:
            raise RunError("this Checkpointer is closed")
        return self._session

    def _settle(self) -> None:
        link = self._open().link
        self._session.saver.hold_still()
        link.wait(lambda: not link.saving)
