"""The compiled kernel. Without a C compiler the install goes on, and NumPy does its work."""

from setuptools import Extension, setup

kernel = Extension(
    "h5prefetch.native._kernel",
    [f"h5prefetch/native/{name}.c" for name in ("_kernel", "_heaps", "_inflate", "_read")],
    depends=[f"h5prefetch/native/{name}.h" for name in ("_heaps", "_inflate", "_read")],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
