"""Runs random programs over random files, and compares every value with h5py's."""

import argparse
import itertools
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(prog="python tests/differential", description=__doc__)
    parser.add_argument(
        "--seed", type=int, default=0, help="the first program's; the rest count up"
    )
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--programs", type=int, help="run so many, however long they take")
    parser.add_argument("--step-seconds", type=float, default=60, help="longer counts as a hang")
    args = parser.parse_args()

    sys.path[0] = str(Path(__file__).resolve().parents[1])
    for name in [name for name in os.environ if name.startswith("H5PREFETCH_")]:
        del os.environ[name]
    from differential.runner import run

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    seeds, end = itertools.count(args.seed), time.monotonic() + 60 * args.minutes
    if args.programs is None:
        seeds = itertools.takewhile(lambda _: time.monotonic() < end, seeds)
    counts, failed = Counter(), []
    try:
        for seed in itertools.islice(seeds, args.programs):
            own, failure = run(seed, args.step_seconds)
            counts += own + Counter(programs=1)
            if failure:
                failed.append(seed)
                print(f"{failure}\nFAILED: seed {seed}. To repeat it:")
                print(f"    {sys.executable} {sys.argv[0]} --seed {seed} --programs 1\n")
    finally:
        print(
            f"{counts['programs']:,} programs, {counts['steps']:,} steps and {counts['values']:,} "
            f"values checked, with {counts['errors']:,} errors from damaged chunks and "
            f"{counts['refusals']:,} refusals by a small budget"
        )
        print(f"failing seeds: {failed}" if failed else "none failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
