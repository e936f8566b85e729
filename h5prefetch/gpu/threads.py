"""Carries one thread's current GPU and stream over to work on another.

A new thread starts on GPU 0 and the default stream. Nothing here imports or starts a framework.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from h5prefetch.gpu import driver
from h5prefetch.gpu.cuda import Gpu

P = ParamSpec("P")
T = TypeVar("T")


def as_on_this_thread(function: Callable[P, T]) -> Callable[P, T]:
    """For a worker thread of ours, which keeps the choice afterwards."""
    torch, cupy, jax = map(sys.modules.get, ("torch", "cupy", "jax"))
    gpu = Gpu.of_thread() if driver.started() else None
    torch_stream = torch.cuda.current_stream() if torch and torch.cuda.is_initialized() else None
    cupy_stream = cupy.cuda.get_current_stream() if cupy and gpu else None
    jax_device = jax.config.jax_default_device if jax else None

    def run(*arguments: P.args, **options: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            if gpu is not None:
                stack.enter_context(gpu.current())
            # Not `with`: going back to GPU 0 afterwards would make a context there.
            if torch and torch_stream is not None:
                torch.cuda.set_stream(torch_stream)
            if cupy_stream is not None:
                cupy_stream.use()
            if jax and jax_device is not None:
                stack.enter_context(jax.default_device(jax_device))
            return function(*arguments, **options)

    return run
