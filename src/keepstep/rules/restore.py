"""Agreeing on the checkpoint to restore: the newest that every rank verifies."""

from keepstep.events.types import Cause, Quarantined
from keepstep.rules.actions import Action, Log, Quarantine, Tell
from keepstep.rules.ending import Ending, Then, refusal
from keepstep.rules.facts import Stored
from keepstep.wire.messages import Checkpoint, Problem, Resume, Verified, Verify


class Restore:
    """One round for each checkpoint tried. Ranks apply nothing until they hear `Resume`."""

    def __init__(
        self,
        generation: int,
        world_size: int,
        live: list[Checkpoint],
        quarantined: list[Checkpoint],
        best_step: int,
    ) -> None:
        self._generation, self._world_size, self._best_step = generation, world_size, best_step
        self._live, self._quarantined = live, quarantined
        self._answers: dict[int, Verified] = {}
        self._damage: list[str] = []
        self.checkpoint: Checkpoint | None = None
        self.agreed = False
        self.ending: Ending | None = None

    def offer(self) -> list[Action]:
        self._answers = {}
        if self._live:
            self.checkpoint = self._live[-1]
            return [Tell(Verify(self._generation, self.checkpoint))]
        if not self._quarantined:
            return self._agree(None)
        found = "; ".join(self._damage) or ", ".join(c.name for c in self._quarantined)
        self.ending = refusal(
            Problem.DAMAGED,
            f"every checkpoint of this run is damaged or in quarantine ({found}). "
            "It will not start from step 0: repair one and name it with "
            "`keepstep checkpoints rollback RUN STEP`, or use a new folder",
        )
        return []

    def verified(self, answer: Verified, now_s: float) -> list[Action]:
        checkpoint = self.checkpoint
        if checkpoint is None or answer.checkpoint != checkpoint.name:
            return []
        self._answers[answer.rank] = answer
        if len(self._answers) < self._world_size:
            return []
        first = {a.problem: a for _, a in sorted(self._answers.items(), reverse=True)}
        if damaged := first.get(Problem.DAMAGED):
            self._damage.append(damaged.reason)
            self._quarantined.append(self._live.pop())
            event = Quarantined(
                at=now_s,
                generation=self._generation,
                step=checkpoint.step,
                checkpoint=checkpoint.name,
                reason=damaged.reason,
            )
            return [Log(event), Quarantine(checkpoint, damaged.reason)]
        if mismatch := first.get(Problem.MISMATCH):
            self.ending = refusal(Problem.MISMATCH, mismatch.reason)
        elif unread := first.get(Problem.STORAGE):
            # The error may pass, and says nothing against the checkpoint.
            self.ending = Ending(
                Then.RESTART, Cause.STORAGE, unread.reason, problem=Problem.STORAGE
            )
        else:
            return self._agree(checkpoint.step)
        return []

    def stored(self, stored: Stored) -> list[Action]:
        if stored.error:
            self.ending = Ending(Then.RESTART, Cause.STORAGE, stored.error, problem=Problem.STORAGE)
            return []
        return self.offer()

    def _agree(self, step: int | None) -> list[Action]:
        self.agreed = True
        return [Tell(Resume(self._generation, step, self._best_step))]
