"""What the coordinator can ask for. Work on storage is done in the order asked."""

from dataclasses import dataclass

from keepstep.events.types import Cause, Event, Outcome
from keepstep.rules.memory import Memory
from keepstep.wire.messages import Checkpoint, Problem, RankOrder, Shard


@dataclass(frozen=True)
class Tell:
    order: RankOrder


@dataclass(frozen=True)
class Log:
    event: Event


@dataclass(frozen=True)
class Claim:
    """Begin the next generation in the journal. Answered by `Claimed`."""

    memory: Memory


@dataclass(frozen=True)
class Prepare:
    """Make a checkpoint's folders. Answered by `Stored`, as are the next two."""

    checkpoint: str
    world_size: int


@dataclass(frozen=True)
class Commit:
    checkpoint: str
    step: int
    shards: tuple[Shard, ...]
    contents: bytes
    memory: Memory


@dataclass(frozen=True)
class Quarantine:
    checkpoint: Checkpoint
    reason: str


@dataclass(frozen=True)
class Discard:
    """Delete what a failed save left."""

    checkpoint: str


@dataclass(frozen=True)
class Launch:
    generation: int
    nodes: tuple[str, ...]
    restarts: int


@dataclass(frozen=True)
class Clear:
    """End the generation's processes. Each node answers with `NodeCleared`."""

    generation: int
    reason: str
    grace_s: float = 0.0


@dataclass(frozen=True)
class Warm:
    """Start the next generation's processes now, if the settings allow, and have them wait."""

    nodes: tuple[str, ...]
    modules: dict[str, str]


@dataclass(frozen=True)
class CheckNode:
    """Answered by `NodeChecked`."""

    node: str


@dataclass(frozen=True)
class Drop:
    """Hear no more from a node. Should it come back, it is to end its processes."""

    node: str


@dataclass(frozen=True)
class End:
    """The last action. `problem` is set when the user has something to mend."""

    outcome: Outcome
    cause: Cause
    reason: str
    memory: Memory
    problem: Problem | None = None
    output: str = ""  # the guilty rank's last


StoreAction = Claim | Prepare | Commit | Quarantine | Discard
HostAction = Launch | Clear | Warm | CheckNode | Drop
Action = Tell | Log | StoreAction | HostAction | End
