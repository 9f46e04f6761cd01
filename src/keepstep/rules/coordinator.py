"""The one decision core: facts and the time go in, actions come out.

    GATHERING -> RUNNING -> CLEARING -> PAUSING -> CLAIMING -> RUNNING ...
                                '-> ENDED

An allocation runs one generation at a time. A generation ends for one reason, but that is judged
only once its processes are gone: the crash of a rank is often the first sign of a lost node or of
a cancelled job. Nothing that a generation says after its end can grant a step or start a commit.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from keepstep.config.policy import Policy
from keepstep.events import types as events
from keepstep.events.types import Cause, Outcome
from keepstep.rules import budget, facts
from keepstep.rules.actions import Action, Claim, Clear, End, Launch, Log, Tell
from keepstep.rules.cadence import Cadence
from keepstep.rules.ending import Ending, Then, refusal
from keepstep.rules.facts import Claimed, Fact, Notice
from keepstep.rules.generation import Generation
from keepstep.rules.memory import Memory
from keepstep.rules.pool import SILENCE_S, Pool
from keepstep.wire import messages as wire
from keepstep.wire.messages import Problem

_CLEAR_S = 60.0  # a rank that outlives SIGKILL this long has a sick node
_CLAIM_S = 600.0
_EXIT_GRACE_S = 10.0  # for a stopped rank's own clean-up
_REQUEUE_S = 10.0  # kept in hand before the time limit


@dataclass(frozen=True)
class Allocation:
    nodes: tuple[str, ...]
    world_size: int
    agents: bool = True  # without them, nothing can be cleared, restarted or watched for silence
    requeues: int = 0
    ends_at: float | None = None


class Stage(Enum):
    GATHERING = auto()
    RUNNING = auto()
    CLEARING = auto()
    PAUSING = auto()
    CLAIMING = auto()
    ENDED = auto()


class Coordinator:
    def __init__(
        self, policy: Policy, allocation: Allocation, claim: Claimed, memory: Memory, now_s: float
    ) -> None:
        self._policy, self._allocation, self._claim = policy, allocation, claim
        self._memory = memory.copy()
        self._cadence = Cadence(policy, self._memory, len(allocation.nodes))
        silence_s = policy.deadlines_s.get("node", SILENCE_S)
        self._pool = Pool(allocation.nodes if allocation.agents else (), silence_s, now_s)
        self.stage = Stage.GATHERING
        self._stage_until = math.inf
        self._generation: Generation | None = None
        self._uncleared: set[str] = set()
        self._notice: Ending | None = None
        self._loss: Ending | None = None
        self._began_at = self._counted_to = now_s

    def handle(self, fact: Fact, now_s: float) -> list[Action]:
        if self.stage is Stage.ENDED:
            return []
        self._memory.exposure_s += now_s - self._counted_to
        self._counted_to = now_s
        actions = self._learn(fact, now_s)
        while True:
            before = self.stage
            actions += self._advance(now_s)
            if self.stage is before:
                return actions

    def next_deadline_s(self) -> float | None:
        """When to tell a `Tick`, if nothing else happens first."""
        if self.stage is Stage.ENDED:
            return None
        due = min(self._stage_until, self._pool.next_deadline_s(), self._leave_at())
        if self._generation and self.stage is Stage.RUNNING:
            due = min(due, self._generation.next_deadline_s())
        return due if due < math.inf else None

    def _learn(self, fact: Fact, now_s: float) -> list[Action]:
        generation = self._generation
        match fact:
            case wire.FromRank() if generation and fact.generation == generation.number:
                return generation.report(fact, now_s)
            case facts.Heard():
                self._pool.heard(fact.node, now_s)
            case facts.Stored() if generation:
                return generation.stored(fact, now_s)
            case facts.Tick():
                return self._tick(now_s)
            case facts.Stalled():
                self._forgive(fact.seconds)
            case facts.Claimed() if self.stage is Stage.CLAIMING:
                self._claim = fact
                self._enter(Stage.GATHERING)
            case facts.JournalLost():
                ending = refusal(Problem.FENCED if fact.fenced else Problem.STORAGE, fact.reason)
                if generation is None:
                    return self._conclude(ending, now_s)
                generation.lose_journal(ending, now_s)
            case facts.NodeLost():
                self._lose(fact.node, fact.reason, now_s)
            case facts.NodeCleared() if generation and fact.generation == generation.number:
                self._uncleared.discard(fact.node)
            case facts.LaunchEnded() if generation and fact.generation == generation.number:
                generation.launch_ended(fact.reason, now_s)
            case facts.SaveWanted() if generation and self.stage is Stage.RUNNING:
                return generation.training.want_save(fact.reason, now_s)
            case facts.Notice():
                return self._take_notice(fact, now_s)
        return []

    def _tick(self, now_s: float) -> list[Action]:
        generation, actions = self._generation, []
        for node, reason in self._pool.overdue(now_s):
            self._lose(node, reason, now_s)
        if now_s >= self._leave_at():
            assert self._allocation.ends_at is not None
            left_s = self._allocation.ends_at - now_s
            within_s = left_s - min(_REQUEUE_S, left_s / 4)
            notice = Notice(Cause.TIME_LIMIT, "the time limit is near", within_s, requeue=True)
            actions = self._take_notice(notice, now_s)
        late = now_s >= self._stage_until
        if self.stage is Stage.RUNNING and generation:
            if late and self._notice:
                generation.end(self._notice, now_s)
            generation.tick(now_s)
        elif late and self.stage is Stage.CLEARING:
            for node in sorted(self._uncleared):
                self._lose(node, "could not end its ranks", now_s)
            actions += self._judge(now_s)
        elif late and self.stage is Stage.PAUSING:
            actions += self._claim_next(now_s)
        elif late and self.stage is Stage.CLAIMING:
            stuck = Ending(Then.REQUEUE, Cause.STORAGE, "the journal does not answer")
            actions += self._conclude(stuck, now_s)
        return actions

    def _advance(self, now_s: float) -> list[Action]:
        generation = self._generation
        if self.stage is Stage.RUNNING and generation:
            if generation.training.stopped:
                self._stage_until = min(self._stage_until, now_s + _EXIT_GRACE_S)
            if self._loss:
                generation.end(self._loss, now_s)
            return self._clear(generation, now_s) if generation.ending else []
        if self.stage is Stage.CLEARING and generation:
            save = generation.training.save
            return [] if self._uncleared or (save and save.committing) else self._judge(now_s)
        if self.stage is Stage.ENDED:
            return []
        if ending := self._notice or self._loss:
            return self._interrupt(ending, None, now_s) + self._conclude(ending, now_s)
        if self.stage is Stage.GATHERING and self._pool.complete:
            return self._launch(now_s)
        return []

    def _launch(self, now_s: float) -> list[Action]:
        if reason := budget.exhausted(self._policy, self._memory):
            gave_up = Ending(Then.FAIL, Cause.UNKNOWN, f"{reason}: the supervisor keeps dying")
            return self._conclude(gave_up, now_s)
        allocation, number = self._allocation, self._claim.generation
        self._generation = Generation(
            self._claim, allocation.world_size, self._policy, self._memory, self._cadence, now_s
        )
        self._enter(Stage.RUNNING)
        launched = events.Launched(
            at=now_s,
            generation=number,
            world_size=allocation.world_size,
            nodes=allocation.nodes,
            restarts=number - 1,
        )
        return [Log(launched), Launch(number, allocation.nodes, number - 1)]

    def _take_notice(self, notice: Notice, now_s: float) -> list[Action]:
        then = Then.REQUEUE if notice.requeue else Then.STOP if notice.on_request else Then.CANCEL
        # A cancel overrides an earlier plan to requeue, and nothing overrides a cancel.
        if self._notice is None or self._notice.then is Then.REQUEUE:
            planned = notice.cause is not Cause.NODE_FAILURE
            self._notice = Ending(then, notice.cause, notice.reason, planned, now_s)
        generation = self._generation
        if self.stage is not Stage.RUNNING or generation is None:
            return []
        if notice.within_s is not None:
            self._stage_until = min(self._stage_until, now_s + notice.within_s)
        if generation.step is None or notice.within_s == 0:
            generation.end(self._notice, now_s)  # nothing to save, or no time to
            return []
        return generation.training.want_save(notice.reason, now_s, stop=True)

    def _leave_at(self) -> float:
        """When to start the last save of the allocation."""
        ends_at = self._allocation.ends_at
        if ends_at is None or self._notice:
            return math.inf
        length_s = ends_at - self._began_at
        tracker = self._generation.training.tracker if self._generation else None
        needed_s = _REQUEUE_S + 2 * (self._cadence.save_s() + (tracker.longest_s if tracker else 0))
        margin_s = max(needed_s, min(self._policy.time_margin_s, length_s / 4))
        return ends_at - min(margin_s, length_s / 2)

    def _lose(self, node: str, reason: str, now_s: float) -> None:
        if node in self._pool.lost or node not in self._pool.active:
            return
        heard_at = self._pool.lose(node)
        self._uncleared.discard(node)
        self._loss = self._loss or Ending(
            Then.REQUEUE, Cause.NODE_FAILURE, f"{node} {reason}", fault_at=heard_at, node=node
        )

    def _clear(self, generation: Generation, now_s: float) -> list[Action]:
        ending = generation.ending
        assert ending is not None
        self._uncleared = set(self._pool.active) - self._pool.lost
        # A command with checkpoints of its own gets the SIGTERM that it expects.
        polite = ending.planned and not generation.attached and self._stage_until > now_s
        grace_s = min(_EXIT_GRACE_S, self._stage_until - now_s) if polite else 0.0
        self._enter(Stage.CLEARING, now_s + grace_s + _CLEAR_S)
        if self._allocation.agents:
            return [Clear(generation.number, ending.evidence, grace_s)]
        return []

    def _judge(self, now_s: float) -> list[Action]:
        generation = self._generation
        assert generation is not None
        ending, self._generation = generation.verdict(), None
        finished = ending.then is Then.FINISH and not generation.training.stopped
        if not finished and ending.then is not Then.FAIL:
            ending = self._explain(ending, generation)
        actions = generation.training.close_span()
        if not finished:
            actions += self._interrupt(ending, generation, now_s)
        if not self._allocation.agents and not finished and not ending.planned:
            problem = ending.problem or Problem.OTHER
            actions.append(Tell(wire.Abort(generation.number, problem, ending.evidence)))
        return actions + self._conclude(ending, now_s, stepped=generation.stepped)

    def _explain(self, ending: Ending, generation: Generation) -> Ending:
        """A notice or a lost node accounts for whatever the ranks did next."""
        notice, loss = self._notice, self._loss
        if notice and not notice.planned and loss:
            return replace(loss, then=notice.then)
        if notice is None:
            return loss or ending
        if generation.attached and generation.step is None and notice.cause is Cause.TIME_LIMIT:
            self._memory.failures_in_a_row += 1  # an allocation too short to start in
        return notice

    def _interrupt(self, ending: Ending, ran: Generation | None, now_s: float) -> list[Action]:
        if not ending.planned:
            self._memory.failures += 1
            self._memory.failures_in_a_row += 1
        interrupted = events.Interrupted(
            at=ran.ended_at if ran else now_s,
            generation=self._claim.generation,
            cause=ending.cause,
            planned=ending.planned,
            step=ran.step if ran else None,
            evidence=ending.evidence,
            fault_at=None if ending.planned else ending.fault_at,
            rank=ending.rank,
            node=ending.node,
        )
        return [Log(interrupted)]

    def _conclude(self, ending: Ending, now_s: float, *, stepped: bool = False) -> list[Action]:
        then, reason = ending.then, ending.evidence
        if then in (Then.RESTART, Then.REQUEUE):
            spent = budget.exhausted(self._policy, self._memory)
            if then is Then.REQUEUE:
                spent = spent or budget.requeues_exhausted(self._policy, self._allocation.requeues)
            if not self._allocation.agents:
                then = Then.FAIL
            elif spent:
                then, reason = Then.FAIL, f"{spent}. The last time, {reason}"
        if then is Then.RESTART:
            if pause_s := budget.pause_s(self._memory, stepped=stepped):
                self._enter(Stage.PAUSING, now_s + pause_s)
                return []
            return self._claim_next(now_s)
        outcome = {
            Then.FINISH: Outcome.FINISHED if self._allocation.agents else Outcome.CLOSED,
            Then.REQUEUE: Outcome.REQUEUED,
            Then.STOP: Outcome.STOPPED,
            Then.CANCEL: Outcome.CANCELLED,
            Then.FAIL: Outcome.FAILED,
        }[then]
        self._enter(Stage.ENDED)
        ended = events.Ended(
            at=now_s, generation=self._claim.generation, outcome=outcome, reason=reason
        )
        end = End(outcome, ending.cause, reason, self._memory.copy(), ending.problem, ending.output)
        return [Log(ended), end]

    def _claim_next(self, now_s: float) -> list[Action]:
        self._cadence.retune()
        self._enter(Stage.CLAIMING, now_s + _CLAIM_S)
        return [Claim(self._memory.copy())]

    def _forgive(self, seconds: float) -> None:
        self._pool.forgive(seconds)
        if self.stage is not Stage.RUNNING:
            self._stage_until += seconds
        if self._generation:
            self._generation.watchdog.forgive(seconds)

    def _enter(self, stage: Stage, until: float = math.inf) -> None:
        self.stage, self._stage_until = stage, until
