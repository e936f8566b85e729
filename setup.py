"""The compiled kernel. Without a C compiler the install goes on, and NumPy does its work."""

from setuptools import Extension, setup

kernel = Extension(
    "h5prefetch.native._kernel",
    ["h5prefetch/native/_kernel.c", "h5prefetch/native/_inflate.c"],
    depends=["h5prefetch/native/_inflate.h"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
