"""`h5prefetch`: the command for users, and all its flags. Only the chosen command is imported."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence
from itertools import takewhile

from h5prefetch import __version__, dropin
from h5prefetch.errors import Error, UsageError

NO_FORESIGHT = "H5PREFETCH_NO_FORESIGHT"
_RUN_USAGE = "h5prefetch run [--no-foresight] (SCRIPT | -m MODULE) [ARGUMENT ...]"
_RUN_FLAGS = {"--no-foresight", "-h", "--help"}


def main(argv: Sequence[str] | None = None) -> None:
    ours, program = _split(sys.argv[1:] if argv is None else argv)
    args = _parser().parse_args(ours, argparse.Namespace(program=program))
    try:
        pkgutil.resolve_name(f"h5prefetch.cli.{args.function}")(args)
        sys.stdout.flush()
    except Error as error:
        sys.exit(f"h5prefetch: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Otherwise Python would try the closed pipe again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def run(args: argparse.Namespace) -> None:
    """It becomes a plain Python, so the program's `__main__`, signals and status are its own."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if program in ([], ["-m"]):
        raise UsageError(f"name the program to run: {_RUN_USAGE}")
    startup = os.path.join(os.path.dirname(dropin.__file__), "startup")
    paths = filter(None, [startup, os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    if args.no_foresight:
        os.environ[NO_FORESIGHT] = "1"
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []  # As torchrun asks.
    os.execv(sys.executable, [sys.executable, *unbuffered, *program])


def _split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Ours, and those of the program to run, which argparse would take for its own or change."""
    count = len(arguments)
    if arguments and arguments[0] == "run":
        count = len(list(takewhile(_RUN_FLAGS.__contains__, arguments[1:]))) + 1
    return list(arguments[:count]), list(arguments[count:])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="h5prefetch", description="Shuffled training batches from HDF5 files, fast."
    )
    parser.add_argument("--version", action="version", version=f"h5prefetch {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, function: str, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.set_defaults(function=function)
        return own

    summary = "shuffle gzip images, many times the memory given, with h5py and with h5prefetch"
    command("demo", "bench:demo", summary)

    summary = "run a Python program with its torch DataLoaders working as h5prefetch's"
    runner = command("run", "main:run", summary)
    runner.usage, add = _RUN_USAGE, runner.add_argument
    add("--no-foresight", action="store_true", help="prefetch nothing from the sampler's order")

    summary = "list what files hold and what a shuffle will cost, and write a Dataset for it"
    add = (inspect := command("inspect", "inspect:run", summary)).add_argument
    add("files", metavar="FILE", nargs="+", help="paths, URLs or globs")
    add("path", metavar="PATH", nargs="?", help="a dataset or group in the files")
    add("--axis", type=int, help="the axis of the samples (default: the format's, or 0)")
    add("--socket", metavar="PATH", help="the daemon whose caches to assume")

    summary = "time a shuffle of your own dataset with h5py and with h5prefetch"
    add = (bench := command("bench", "bench:run", summary)).add_argument
    add("file", metavar="FILE")
    add("path", metavar="PATH", help="the dataset in the file")
    add("--axis", type=int, default=0, help="the axis of the samples (default: 0)")
    add("--batch-size", type=int, default=64, help="(default: 64)")
    add("--seconds", type=float, default=10, help="for each side (default: 10)")
    add("--socket", metavar="PATH", help="the daemon's socket")

    summary = "show a running daemon's memory, throughput and clients"
    add = command("status", "status:run", summary).add_argument
    add("--socket", metavar="PATH", help="the daemon's socket")
    add("--json", action="store_true", help="print every figure as JSON")
    add("--watch", action="store_true", help="refresh each second until Ctrl-C")

    cache = command("cache", "cache:run_cache", "list or clear a folder of the disk cache")
    cache.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    cache.set_defaults(disk_cache=None)

    summary = "decode a dataset into a folder of the disk cache, ahead of a job"
    add = (warm := command("warm", "cache:run_warm", summary)).add_argument
    add("files", nargs="+", metavar="FILES", help="paths or globs, as the job gives them")
    add("path", metavar="DATASET", help="as the job's field has it")
    add("--axis", type=int, nargs="+", default=[0], help="the field's sample axes (default: 0)")
    add("--dtype", help="the field's type, if it casts")
    add("--disk-cache", metavar="SIZE", help="the folder's limit (H5PREFETCH_DISK_CACHE)")

    command("doctor", "doctor:run", "check this machine and try a small read, for a bug report")

    for each in (cache, warm):
        each.add_argument("--cache-dir", metavar="FOLDER", help="(H5PREFETCH_CACHE_DIR)")
        each.add_argument("--config", metavar="FILE", help="the daemon's (H5PREFETCH_CONFIG)")
    for each in (inspect, bench, warm):
        each.add_argument(
            "--storage-option",
            "-o",
            dest="storage_options",
            action="append",
            default=[],
            type=_pair,
            metavar="KEY=VALUE",
            help="for URLs; others can see a command line, so give keys in the store's variables",
        )
    return parser


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("give KEY=VALUE, such as skip_signature=true")
    return key, value
