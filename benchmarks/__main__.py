"""Time bigface and its peers, and print a Markdown table for each case."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.harness import run_case, run_child_process
from benchmarks.report import TABLE_HEADER, format_case_rows, plot_speedups


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"Any of: {', '.join(CASES)}. Default: all except the long ones.")
    parser.add_argument("--only", default="", help="Run only the contenders whose names contain this substring.")
    parser.add_argument("--rounds", type=int, default=1, help="Processes per contender. A slow one gets only one.")
    parser.add_argument("--json", type=Path, help="Merge the results into this JSON file.")
    parser.add_argument("--plot", type=Path, help="Plot the speedup of every case that has a peer to this SVG file.")
    return parser.parse_args()


def main():
    """Run the selected cases. Return exit code 1 if a contender failed or a target was missed, else 0."""
    arguments = parse_arguments()
    results_by_case = {}
    if arguments.json and arguments.json.exists():
        results_by_case = json.loads(arguments.json.read_text())

    peak_rates = run_child_process("limits")
    print("Limits:", ", ".join(f"{name} {rate / 1e9:.3g} G/s" for name, rate in peak_rates.items()))
    print(f"\n{TABLE_HEADER}")

    has_failures = False
    for case_name in arguments.cases or [case.name for case in CASES.values() if not case.is_long]:
        case = CASES[case_name]
        results = run_case(case, peak_rates, arguments.only, arguments.rounds)
        results_by_case[case_name] = results
        has_failures |= any("error" in result or not result.get("met", True) for result in results)
        print(format_case_rows(case, results), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results_by_case))
    if arguments.plot:
        plot_speedups(results_by_case, arguments.plot)
    return int(has_failures)


if __name__ == "__main__":
    sys.exit(main())
