"""Compares each compiled loop with its equal in Python, under ASan and UBSan.

It builds the C with $CC (gcc by default, or clang), and runs seeded cases in a Python that has the
sanitizers loaded. Each case has sound or damaged arguments, in buffers of their exact size.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FLAGS = [
    *("-shared", "-fPIC", "-g", "-O1", "-fno-omit-frame-pointer", "-DPy_LIMITED_API=0x030B0000"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fwrapv"),
]


def build(library: Path) -> str:
    """Returns the sanitizers' runtime, which must be loaded before Python itself."""
    compiler = shlex.split(os.environ.get("CC", "gcc"))

    def ask(flag: str) -> str:
        return subprocess.check_output([*compiler, flag], text=True).strip()

    clang = "clang" in ask("--version")
    names = [f"libclang_rt.asan{end}.so" for end in ("", f"-{os.uname().machine}")]
    found = [ask(f"-print-file-name={name}") for name in (names if clang else ["libasan.so"])]
    runtime = next(filter(os.path.isabs, found), None)
    if runtime is None:
        sys.exit(f"{compiler[0]} has no ASan runtime; install libasan, or clang's compiler-rt")
    sources = sorted((ROOT / "h5prefetch" / "native").glob("*.c"))
    flags = [*FLAGS, *["-shared-libasan"] * clang, f"-I{sysconfig.get_path('include')}"]
    subprocess.run([*compiler, *flags, *sources, "-o", library], check=True)
    return runtime


def main() -> None:
    parser = argparse.ArgumentParser(prog="python fuzz", description=__doc__)
    parser.add_argument("loops", nargs="*", help="those to try, as place; by default all")
    parser.add_argument("--seconds", type=float, default=60, help="for all the loops together")
    parser.add_argument("--seed", type=int, default=0, help="the first case's; the rest count up")
    parser.add_argument("--cases", type=int, default=0, help="so many a loop, in place of a time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="h5p-fuzz-") as name:
        folder = Path(name)
        environment = os.environ | {
            "LD_PRELOAD": build(folder / "_kernel.so"),
            # Python frees little at its exit, and allocates too often to record long stacks.
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2",
            "UBSAN_OPTIONS": "print_stacktrace=1",
            "PYTHONMALLOC": "malloc",
        }
        arguments = map(str, (folder, args.seconds, args.seed, args.cases, *args.loops))
        command = [sys.executable, str(ROOT / "fuzz" / "cases.py"), *arguments]
        status = subprocess.run(command, env=environment).returncode
        if status and (folder / "case").exists():
            loop, seed = (folder / "case").read_text().split()
            print(f"FAILED{': it hung' * (status == -signal.SIGALRM)}. To repeat it:")
            print(f'    make fuzz ARGS="{loop} --seed {seed} --cases 1"')
    sys.exit(bool(status))


if __name__ == "__main__":
    main()
