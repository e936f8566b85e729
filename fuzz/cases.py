"""Runs the cases, in the process that `__main__.py` starts with the sanitizers.

A loop has its case, `try_NAME`, among the `CASES` of a `fuzz_*.py` file. It returns a word for
what came of it, and those are counted, so that a fuzzer which only meets refusals shows as one.
"""

import importlib
import itertools
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

CASE_SECONDS = 30


def find_cases(kernel: Any) -> dict[str, Any]:
    files = [importlib.import_module(path.stem) for path in Path(__file__).parent.glob("fuzz_*.py")]
    cases = {case.__name__.removeprefix("try_"): case for file in files for case in file.CASES}
    if untried := {name for name in dir(kernel) if not name.startswith("_")} - cases.keys():
        sys.exit(f"no case tries {', '.join(untried)}; add one to a fuzz_*.py file")
    return dict(sorted(cases.items()))


def main(folder: str, seconds: str, first: str, count: str, *names: str) -> None:
    os.chdir(folder)
    sys.path.insert(0, folder)
    kernel = importlib.import_module("_kernel")
    cases = find_cases(kernel)
    if unknown := set(names) - cases.keys():
        sys.exit(f"there is no loop {', '.join(unknown)}; they are {', '.join(cases)}")
    # A sanitizer ends the process with no word from Python, so the case is written down first.
    note = os.open("case", os.O_WRONLY | os.O_CREAT)
    for name in names or cases:
        outcomes: Counter[str] = Counter()
        end = time.monotonic() + float(seconds) / len(names or cases)
        for seed in itertools.islice(itertools.count(int(first)), int(count) or None):
            os.pwrite(note, f"{name} {seed}".ljust(64).encode(), 0)
            signal.alarm(CASE_SECONDS)
            outcomes[cases[name](kernel, random.Random(seed))] += 1
            if not int(count) and time.monotonic() > end:
                break
        shown = ", ".join(f"{number:,} {outcome}" for outcome, number in sorted(outcomes.items()))
        print(f"{name}: {outcomes.total():,} cases: {shown}", flush=True)
    signal.alarm(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
