"""The entry point of the harness's child processes. It prints its result as one line of JSON.

The arguments are ``limits`` to measure the machine's peak rates, ``CASE`` to prepare the data of a case, or
``CASE CONTENDER`` to measure one contender.
"""

import json
import sys

from benchmarks.harness import BACKGROUND_SERVICES, measure_workload


def main(case_name, contender_name=None):
    if case_name == "limits":
        from benchmarks.limits import measure_peak_rates

        print(json.dumps(measure_peak_rates()))
        return

    from benchmarks.cases import CASES

    case = CASES[case_name]
    with BACKGROUND_SERVICES:
        if contender_name is None:
            case.prepare_data()
            result = {}
        else:
            result = measure_workload(case.contenders[contender_name]())
        print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
