"""When CUDA starts, on which GPU, and with how little installed."""

import os
import sys
import traceback

import pytest
from daemons import id_file
from standin import on_standin
from standin.loops import GZIP, WIDTH, check_epoch, ids, on_device, serve

import h5prefetch
from h5prefetch import Dataset, Index, Loader
from h5prefetch.gpu.cuda import Gpu


@on_standin
def test_ranks_fork_and_choose_their_gpu_after_the_loaders_are_made(tmp_path):
    serve(tmp_path)
    data = Dataset(id_file(tmp_path / "a.h5", 32, WIDTH), ("x", Index()))
    direct, pinned = on_device(data), Loader(data, 8, pin_memory=True)
    for rank in (1, 0):
        if (pid := os.fork()) == 0:
            try:
                with Gpu.at(rank).current():
                    assert {each.gpu.index for batch in direct for each in batch} == {rank}
                    check_epoch(direct, 32)
                    check_epoch(pinned, 32)
                assert not Gpu.at(1 - rank).active
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0


@on_standin
def test_an_unfit_framework_is_refused_at_once_and_cuda_stays_unstarted(card, tmp_path):
    serve(tmp_path)
    data = Dataset(id_file(tmp_path / "a.h5", 4), "x")
    sys.modules["cupy"] = None
    with pytest.raises(ImportError, match="needs cupy"):
        Loader(data, device="cuda")
    if not pytest.importorskip("torch").backends.cuda.is_built():
        with pytest.raises(h5prefetch.Error, match="built without CUDA"):
            Loader(data, device="cuda", output="torch")
    Loader(data, pin_memory=True, output="torch")
    assert not (card.directory / f"process-{os.getpid()}").exists()


@on_standin
def test_cuda_bindings_alone_is_enough(tmp_path):
    sys.modules.update(kvikio=None, cupy=None)
    daemon = serve(tmp_path, prelude="import sys; sys.modules.update(kvikio=None, cupy=None)")
    for options in ({}, GZIP):
        file = id_file(tmp_path / f"{len(options)}.h5", 32, WIDTH, **options)
        check_epoch(on_device(Dataset(file, ("x", Index())), shuffle=True), 32)
        whole = h5prefetch.read(file, "x", device="cuda", output="dlpack")
        with h5prefetch.Writer(tmp_path / "out.h5", "x", length=32, overwrite=True) as writer:
            writer.append(whole)
        assert ids(h5prefetch.read(tmp_path / "out.h5", "x")) == list(range(32))
    assert "kvikio is not installed" in daemon.status()["backend_reason"]
