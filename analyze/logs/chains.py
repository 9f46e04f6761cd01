"""Links the jobs that continue each other into runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from keepstep.analyze.timeline import Generation, Interruption, Run, Status
from keepstep.events.types import Cause

_SLACK_S = 5.0


@dataclass
class Link:
    run: Run
    is_named: bool  # its files were named one by one, which says that they belong together

    @property
    def family(self) -> str:
        return re.sub(r"\d+", "", self.run.name)

    @property
    def trained(self) -> list[Generation]:
        return [g for g in self.run.generations() if g.first_step is not None]


def link(links: list[Link]) -> list[Run]:
    if all(link.run.dated and link.run.allocations[0].start for link in links):
        links = sorted(links, key=lambda link: link.run.allocations[0].start or 0)
    elif all(link.trained for link in links):
        links = sorted(links, key=lambda link: link.trained[0].start_step or 0)
    chains: list[Link] = []
    for later in links:
        scores = ((_kinship(chain, later), index) for index, chain in enumerate(chains))
        score, index = max(scores, default=(0, 0))
        if score:
            _append(chains[index].run, later.run)
        else:
            chains.append(later)
    for chain in chains:
        chain.run.notes += _gaps(chain)
        if not chain.run.dated:
            _lay_end_to_end(chain.run)
    return [chain.run for chain in chains]


def _kinship(earlier: Link, later: Link) -> int:
    """0 if `later` does not continue `earlier`; otherwise, the higher the likelier."""
    end, start = earlier.run.allocations[-1].end, later.run.allocations[0].start
    if earlier.run.dated and later.run.dated and end and start and start < end - _SLACK_S:
        return 0
    before, after = earlier.trained, later.trained
    if before and after and earlier.run.sources[0] != later.run.sources[0]:
        return 0
    is_kin = earlier.family == later.family
    is_meant = earlier.is_named and later.is_named
    if not (after and (step := after[0].start_step)):
        # Starting from nothing continues only a run that has nothing to resume from.
        has_saved = any(s.committed is not False for g in before for s in g.saves)
        is_over = earlier.run.status is Status.FINISHED or (has_saved and bool(after))
        return 0 if is_over else int(is_meant or is_kin)
    saved = {s.step for g in before for s in g.saves} | {g.start_step for g in before}
    is_within = any((g.start_step or 0) < step <= (g.reach or g.last_step or 0) for g in before)
    if step in saved:
        return 4 + is_kin
    return (1 + is_within + is_kin) * (is_meant or (is_kin and (is_within or not before)))


def _append(run: Run, later: Run) -> None:
    last = run.allocations[-1].generations[-1]
    if run.status is Status.OPEN and last.interruption is None:
        evidence = f"{run.name}: the log stops, with no sign of why"
        last.interruption = Interruption(None, Cause.UNKNOWN, None, evidence)
    first_name = run.name.partition(" to ")[0]
    run.name = first_name if first_name == later.name else f"{first_name} to {later.name}"
    if run.sources[0] == "log":
        run.sources[0], run.step_unit = later.sources[0], later.step_unit
    run.sources = list(dict.fromkeys([*run.sources, *(s for s in later.sources if s != "log")]))
    run.allocations += later.allocations
    run.status, run.dated = later.status, run.dated and later.dated
    run.samples_per_step = run.samples_per_step or later.samples_per_step
    run.step_times_s += later.step_times_s
    run.notes = list(dict.fromkeys([*run.notes, *later.notes]))


def _gaps(chain: Link) -> Iterator[str]:
    for before, after in pairwise(chain.trained):
        if (after.start_step or 0) > (before.reach or after.start_step or 0):
            yield (
                f"No log shows the {chain.run.step_unit} from {before.last_step:,} to "
                f"{after.start_step:,}; a job's output may be missing."
            )


def _lay_end_to_end(run: Run) -> None:
    now = None
    for allocation in run.allocations:
        if allocation.start is not None and allocation.end is not None:
            allocation.shift(0 if now is None else now - allocation.start)
            now = allocation.end
