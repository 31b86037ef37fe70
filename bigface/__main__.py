"""The entry point of the ``bigface`` command."""

import gc
import os
import sys


def run() -> int:
    """Configure the process for one command, run the command, and return its exit code."""
    # NumPy and SciPy each load their own OpenBLAS, whose idle threads would spin on the cores that the other needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    # The imports create about a million long-lived objects. Garbage collection passes over them, during the imports
    # and again at exit, would add 0.5 s to every command.
    gc.set_threshold(50_000)
    from bigface.cli import main

    exit_code = main()
    gc.freeze()
    return exit_code


if __name__ == "__main__":
    sys.exit(run())
