"""The simulator against the reference values, and its speed. Exits 1 if a target is missed.

    python benchmarks/simulate.py [--runs 400] [--rows 0,10,20]

Times are the CPU seconds of the whole command, its start-up included.
"""

import argparse
import json
import resource
import subprocess
import sys
import tomllib
from pathlib import Path

REFERENCE = Path(__file__).parents[1] / "tests" / "sim" / "reference.toml"
TARGETS = {
    "formula's worst gap": 0.005,
    "simulator's worst gap, fractions included": 0.008,
    "stragglers' worst gap": 0.01,
    "slowest row, CPU seconds": 30,
    "54 days on 16,384 ranks, CPU seconds": 5,
}


def simulate(flags):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "keepstep", "simulate", "--json", *flags.split()]
    document = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return document, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def check_row(row, runs):
    cost_s, minutes, *expected = row
    found, cpu_s = simulate(
        f"--mtbf 3.1h --restart 10m --work 200h --cost {cost_s} --interval {minutes}m --runs {runs}"
    )
    values = [found["fractions"][part] for part in ("useful", "checkpoint", "rework", "restart")]
    gap = max(abs(value - known) for value, known in zip(values, expected, strict=True))
    formula = found["formula_goodput"]
    cells = f"{expected[0]:9.3f} {formula:8.4f} {values[0]:9.4f} {gap:9.4f} {cpu_s:5.1f}"
    print(f"{cost_s:4} s {minutes:5} min {cells}", flush=True)
    return abs(formula - expected[0]), gap, cpu_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--rows", help="their numbers, from 0 [default: all]")
    args = parser.parse_args()
    reference = tomllib.loads(REFERENCE.read_text())
    rows = reference["rows"]
    rows = [rows[int(number)] for number in args.rows.split(",")] if args.rows else rows

    print("  cost  interval reference  formula simulated worst gap CPU s")
    checked = [check_row(row, args.runs) for row in rows]
    formula, simulator, row_s = map(max, zip(*checked, strict=True))
    cases = simulate("--experiment stragglers")[0]["cases"]
    steps = {(case["ranks"], case["chance"]): case["step"] for case in cases}
    slow = max(abs(steps[ranks, chance] - step) for ranks, chance, step in reference["stragglers"])
    figures = formula, simulator, slow, row_s, simulate("--preset llama3")[1]

    print()
    for (name, target), figure in zip(TARGETS.items(), figures, strict=True):
        print(f"{name}: {figure:.3g} (target {target}{'' if figure <= target else ', MISSED'})")
    return any(figure > target for figure, target in zip(figures, TARGETS.values(), strict=True))


if __name__ == "__main__":
    sys.exit(main())
