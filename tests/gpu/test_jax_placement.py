"""Where JAX computes on host batches. A second CPU device stands for the accelerator."""

import os

import numpy as np
import pytest
from daemons import id_file
from standin import spawn

import h5prefetch

ROWS, WIDTH = 640, 4096


def test_a_step_runs_where_its_parameters_are(daemon, tmp_path):
    pytest.importorskip("jax")
    devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    file = id_file(tmp_path / "a.h5", ROWS, WIDTH)
    assert spawn(train, file, env=os.environ | devices).wait() == 0


def train(file):
    import jax

    host, accelerator = jax.devices()
    jax.config.update("jax_default_device", accelerator)
    step = jax.jit(lambda weight, x: x.sum(1) * weight)
    weights = jax.numpy.ones((), "i4"), jax.device_put(np.int32(1), accelerator)
    data = h5prefetch.Dataset(file, ("x", h5prefetch.Index()))
    results = []
    for x, index in h5prefetch.Loader(data, 16, shuffle=True, output="jax"):
        assert x.devices() == index.devices() == {host}
        assert not index.committed
        results += [(step(weight, x), index) for weight in weights]
    whole = h5prefetch.read(file, "x", output="jax")
    results += [(step(weight, whole), np.arange(ROWS)) for weight in weights]
    for sums, index in results:
        assert sums.devices() == {accelerator}
        np.testing.assert_array_equal(sums, np.asarray(index) * WIDTH)
