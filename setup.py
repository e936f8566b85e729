"""The compiled kernel. Without a C compiler the install goes on, and NumPy does its work."""

from setuptools import Extension, setup

PARTS = [f"h5prefetch/native/_{name}" for name in ("bits", "heaps", "inflate", "read")]

kernel = Extension(
    "h5prefetch.native._kernel",
    ["h5prefetch/native/_kernel.c", *(f"{part}.c" for part in PARTS)],
    depends=[f"{part}.h" for part in PARTS],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
