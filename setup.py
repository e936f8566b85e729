"""Builds the compiled loops, once for every Python from 3.11 on."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

REMEDY = """

h5prefetch could not compile its C code: {}

It needs a C compiler and Python's headers. Install them, and try again:
    Debian, Ubuntu:   apt install gcc python3-dev
    Fedora, RHEL:     dnf install gcc python3-devel
    conda, no root:   conda install -c conda-forge c-compiler
Or run `make wheel` on a machine that has them, and install that wheel here.
"""


class Build(build_ext):
    def run(self) -> None:
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError, OSError) as error:
            raise SystemExit(REMEDY.format(error)) from None


def files(pattern: str) -> list[str]:
    return sorted(map(str, Path("h5prefetch/native").glob(pattern)))


kernel = Extension(
    "h5prefetch.native._kernel",
    files("*.c"),
    depends=files("*.h"),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-fwrapv", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
)
setup(
    ext_modules=[kernel],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
