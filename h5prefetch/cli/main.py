"""`h5prefetch`: the command for users."""

import argparse
import os
import sys
from collections.abc import Sequence

from h5prefetch import __version__
from h5prefetch.cli import bench, cache, demo, doctor, inspect, run, status
from h5prefetch.errors import Error


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="h5prefetch", description="Shuffled training batches from HDF5 files, fast."
    )
    parser.add_argument("--version", action="version", version=f"h5prefetch {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (demo, run, inspect, bench, status, cache, doctor):
        command.add_parser(commands)
    ours, program = run.split(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(ours, argparse.Namespace(program=program))
    try:
        args.run(args)
        sys.stdout.flush()
    except Error as error:
        sys.exit(f"h5prefetch: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Otherwise Python would try the closed pipe again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


if __name__ == "__main__":
    main()
