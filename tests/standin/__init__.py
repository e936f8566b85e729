"""A stand-in CUDA driver, on which real cuda-bindings and real kvikio run without a GPU.

    @on_standin
    def test_an_event_waits_for_its_stream(card: Card) -> None:
        event = Event(Gpu.find("cuda"))
        with card.hold():
            event.record(0)
            assert not event.query()

Processes that such a test starts, a daemon for one, are on the same card. It runs no kernels, so
torch, CuPy and JAX cannot use it: ask for the output "dlpack", and read arrays with `to_host()`.
"""

from standin.card import Card, until
from standin.running import on_both, on_gpu, on_standin, spawn

__all__ = ["Card", "on_both", "on_gpu", "on_standin", "spawn", "until"]
