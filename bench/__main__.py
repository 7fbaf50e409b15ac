"""Measures Postroom against its targets. Exits 1 on a miss, and 2 if a run does not count."""

import argparse
import compileall
import math
import os
import sys
from pathlib import Path

import postroom
from bench import chart, machine, table
from bench.cases import CASES
from bench.plan import Plan, Spoiled


def main():
    options = read_arguments()
    # They would override the settings of the processes that are measured.
    for name in [name for name in os.environ if name.startswith("POSTROOM_")]:
        del os.environ[name]
    # As pip does. With PYTHONDONTWRITEBYTECODE, a checkout would be compiled at every start.
    compileall.compile_dir(Path(postroom.__file__).parent, quiet=1)
    plan = Plan(options.runs, options.scale, options.scratch.resolve())
    figures = []
    try:
        machine.require_disk(plan.scratch)
        print(machine.describe(plan.scratch), flush=True)
        for name in options.cases or CASES:
            print(f"\n{name}: {CASES[name].__doc__.splitlines()[0]}", file=sys.stderr)
            figures += CASES[name].measure(plan)
    except Spoiled as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    finally:
        if figures:
            print(f"\n{table.draw(figures, plan)}")
    if options.chart and not chart.draw(figures, options.chart):
        print("bench: no chart, since none of these cases has a peer", file=sys.stderr)
    return 0 if all(figure.met for figure in figures) else 1


def read_arguments():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    add("--runs", type=int, default=3, help="runs to take each median of (default: 3)")
    add("--scale", type=float, default=1, help="multiplies the size of every case (default: 1)")
    add("--scratch", type=Path, default="/var/tmp", help="a folder on a disk (default: /var/tmp)")
    add("--chart", type=Path, metavar="FILE", help="draw the comparisons as an .svg or .png")
    options = parser.parse_args()
    for name in options.cases:
        if name not in CASES:
            parser.error(f"{name} is not a case; use {', '.join(CASES)}")
    if options.runs < 1 or not 0 < options.scale < math.inf:
        parser.error("--runs and --scale must be above 0")
    if not options.scratch.is_dir():
        parser.error(f"--scratch: {options.scratch} is not a folder")
    if options.chart and not (
        options.chart.suffix.lower() in (".svg", ".png") and options.chart.parent.is_dir()
    ):
        parser.error(f"--chart: {options.chart} is not an .svg or .png in a folder that exists")
    return options


if __name__ == "__main__":
    sys.exit(main())
