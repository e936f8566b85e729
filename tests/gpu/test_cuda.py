import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from standin import Card, on_both, on_standin, spawn

from h5prefetch.errors import DeviceError, MissingPackageError, UsageError
from h5prefetch.gpu import driver
from h5prefetch.gpu.cuda import Gpu
from h5prefetch.gpu.device_array import DeviceArray
from h5prefetch.gpu.segment import DeviceSegment
from h5prefetch.gpu.streams import Event, Stream


@pytest.mark.skipif(driver.installed(), reason="this machine has a driver")
def test_a_missing_driver_is_named_with_its_remedy() -> None:
    with pytest.raises(DeviceError, match=r"NVIDIA driver.*device='cpu'"):
        Gpu.find("cuda")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:0 ", 0])
def test_a_device_that_is_no_name_of_a_gpu_is_refused(name: object) -> None:
    with pytest.raises(UsageError, match="cuda:N"):
        Gpu.find(name)


def test_importing_the_layer_loads_no_gpu_library() -> None:
    code = (
        "import sys, h5prefetch.gpu.arrays, h5prefetch.gpu.segment;"
        "assert not {'cuda', 'cupy', 'torch', 'jax', 'kvikio'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@on_standin
def test_each_obstacle_is_named_with_its_remedy(card: Card) -> None:
    sys.modules["cuda.bindings"] = None
    with pytest.raises(MissingPackageError, match=r"\.\[cuda\]"):
        Gpu.find("cuda")
    del sys.modules["cuda.bindings"]
    card.set(devices=0)
    with pytest.raises(DeviceError, match=r"no GPU is visible.*CUDA_VISIBLE_DEVICES"):
        Gpu.find("cuda")
    card.set(devices=1, vmm=0)
    with pytest.raises(DeviceError, match=r"no cuda:1.*sees 1"):
        Gpu.find("cuda:1")
    gpu = Gpu.find("cuda:0")
    with pytest.raises(DeviceError, match=r"virtual memory management.*pin_memory"):
        DeviceSegment.create(gpu, 1)
    card.set(vmm=1, memory=1 << 20, can_register=0)
    with pytest.raises(DeviceError, match=r"out of memory.*\[cache\] device"):
        DeviceSegment.create(gpu, 1)
    with pytest.raises(DeviceError, match="pin_memory=False"):
        gpu.register(np.zeros(8).ctypes.data, 64)
    sys.modules["cupy"] = None
    with pytest.raises(MissingPackageError, match="needs cupy"):
        Gpu.find("cuda", "cupy")


@on_standin
def test_exclusive_mode_is_found_without_taking_the_gpu(card: Card) -> None:
    card.set(exclusive=1)
    with pytest.raises(DeviceError, match=r"exclusive-process.*nvidia-smi -c DEFAULT"):
        Gpu.by_uuid(Gpu.at(0).uuid)
    assert card.contexts() == 0
    assert Gpu.at(0).call("cuMemGetInfo")[0] == Gpu.at(0).total_memory
    assert spawn(find_the_gpu_busy).wait() == 0


def find_the_gpu_busy() -> None:
    with pytest.raises(DeviceError, match=r"busy.*exclusive-process"):
        Stream(Gpu.at(0))


@on_standin
def test_a_uuid_names_the_same_gpu_under_other_numbering() -> None:
    first, second = Gpu.all()
    assert first.uuid == "GPU-c0c0c000-c0c0-c0c0-c0c0-c0c0c0c0c0c0"
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "1"}
    assert spawn(see_only, second.uuid, second.name, first.uuid, env=env).wait() == 0


def see_only(uuid: str, name: str, hidden: str) -> None:
    assert (Gpu.by_uuid(uuid).index, Gpu.by_uuid(uuid).name) == (0, name)
    with pytest.raises(DeviceError, match="CUDA_VISIBLE_DEVICES"):
        Gpu.by_uuid(hidden)


@on_standin
def test_a_call_leaves_the_callers_context_as_it_was() -> None:
    first, second = Gpu.all()
    with second.current():
        Stream(first)
        assert Gpu.find("cuda") is second
    assert Gpu.find("cuda") is first
    with pytest.raises(DeviceError, match="201"):
        driver.call("cuStreamCreate", 1)


@on_both
def test_copies_run_in_order_from_any_thread() -> None:
    gpu = Gpu.find("cuda")
    stream, event = Stream(gpu), Event(gpu)
    first, second = (DeviceArray.empty(gpu, (100,), np.uint8) for _ in range(2))
    source, result = np.arange(100, dtype=np.uint8), np.zeros(100, np.uint8)

    def work() -> None:
        gpu.copy_to_device(first.pointer, source.ctypes.data, 100, stream.handle)
        gpu.memset(first.pointer + 90, 7, 10, stream.handle)
        gpu.copy_on_device(second.pointer, first.pointer, 100, stream.handle)
        event.record(stream.handle)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    event.synchronize()
    gpu.copy_to_host(result.ctypes.data, second.pointer, 100, 0)
    gpu.synchronize(0)
    assert result.tolist() == [*range(90), *[7] * 10]
    assert event.query()


@on_standin
def test_an_event_is_done_only_when_the_copy_before_it_is(card: Card) -> None:
    gpu = Gpu.find("cuda")
    stream, event = Stream(gpu), Event(gpu)
    source, result = DeviceArray.from_host(gpu, np.ones(8)), np.zeros(8)
    gpu.register(result.ctypes.data, 64)
    assert card.registered() == [(result.ctypes.data, 64)]
    with card.hold(stream=stream.handle):
        gpu.copy_to_host(result.ctypes.data, source.pointer, 64, stream.handle)
        event.record(stream.handle)
        assert not event.query()
        assert not result.any()
    event.synchronize()
    assert result.all()
    gpu.unregister(result.ctypes.data)
    assert card.registered() == []


@on_both
def test_a_forked_child_is_told_to_spawn_and_frees_nothing() -> None:
    segment = DeviceSegment.create(Gpu.find("cuda"), 1)
    if (pid := os.fork()) == 0:
        segment.close()
        try:
            Gpu.find("cuda")
        except DeviceError as error:
            os._exit("spawn" not in str(error))
        os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert segment.view(0, 4).to_host().tolist() == [0] * 4
