"""The scale effect of passing slowness: a step waits for its slowest rank.

No rank is slow for long, so the rules have nothing to decide, and no coordinator runs.
"""

from dataclasses import dataclass

import numpy as np

RANKS = (8, 64, 512, 4096, 32768, 131072)
CHANCES = (0.0005, 0.002)
STEPS = 200_000


@dataclass(frozen=True)
class Row:
    ranks: int
    chance: float  # that one rank is slow in one step
    any_slow: float
    step: float  # the mean, over the ideal
    formula: float
    steps: int = STEPS


def row(ranks: int, chance: float, factor: float, seed: int) -> Row:
    slow = np.random.default_rng([seed, ranks]).binomial(ranks, chance, STEPS)
    any_slow = 1 - (1 - chance) ** ranks
    step = float(np.where(slow > 0, factor, 1.0).mean())
    return Row(ranks, chance, any_slow, step, 1 + any_slow * (factor - 1))
