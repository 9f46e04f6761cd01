"""The allocation's nodes: which have answered, and which have gone silent."""

import math
from collections import OrderedDict
from collections.abc import Sequence

SILENCE_S = 20.0
ARRIVAL_S = 300.0  # agents start from a shared file system, which can be slow


class Pool:
    def __init__(self, nodes: Sequence[str], silence_s: float, now_s: float) -> None:
        self.active = list(nodes)
        self.lost: set[str] = set()
        self._silence_s = silence_s
        self._absent = dict.fromkeys(nodes)
        self._arrive_by = now_s + max(ARRIVAL_S, silence_s)
        self._heard_at: OrderedDict[str, float] = OrderedDict()  # longest silent first

    @property
    def complete(self) -> bool:
        return not self._absent

    def heard(self, node: str, now_s: float) -> None:
        if node in self._heard_at or node in self._absent:
            self._absent.pop(node, None)
            self._heard_at[node] = now_s
            self._heard_at.move_to_end(node)

    def lose(self, node: str) -> float | None:
        """When the node was last heard from. It does not come back within this allocation."""
        self.lost.add(node)
        self._absent.pop(node, None)
        return self._heard_at.pop(node, None)

    def forgive(self, seconds: float) -> None:
        self._arrive_by += seconds
        for node in self._heard_at:
            self._heard_at[node] += seconds

    def next_deadline_s(self) -> float:
        oldest = next(iter(self._heard_at.values()), math.inf)
        return min(oldest + self._silence_s, self._arrive_by if self._absent else math.inf)

    def overdue(self, now_s: float) -> list[tuple[str, str]]:
        """Each node that is past its deadline, with the reason."""
        late = []
        for node, heard_at in self._heard_at.items():
            if now_s < heard_at + self._silence_s:
                break
            late.append((node, f"was silent for {now_s - heard_at:.1f} s"))
        if now_s >= self._arrive_by:
            late += [(node, "never started its agent") for node in self._absent]
        return late
