"""Takes a batch from a worker to the loop in one message, through shared memory that is recycled.

torch maps new shared memory for each tensor and passes its descriptor, which costs more than most
classes' own work. Here a worker keeps *blocks*, which the loop's process maps once. A block's first
byte says whether that process still has a view of it. A worker never waits for one: it makes
another, and forgets those that have not come back.
"""

import contextlib
import ctypes
import io
import itertools
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from h5prefetch.model.arrays import Array
from h5prefetch.system import libc

_FREE, _LENT, _FORKED = range(3)
"""A block that a forked child may see is never written again."""
_HEADER_BYTES = 64
_INLINE_BYTES = 16 << 10
"""Smaller tensors travel in the message."""
_SMALL_SAMPLE_BYTES = 2 << 10
"""Up to here, making a tensor of each sample costs more than copying it."""
_HELD_BATCHES = 6
"""A block is forgotten once it has gone unused for so many batches beyond those in flight."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None)
_Key = tuple[int, int]
"""A worker's process, and its number for a block."""


def keep_freed_memory() -> None:
    """Or each of a class's large temporaries is fresh pages. It keeps 256 MiB at most."""
    mallopt = getattr(_libc, "mallopt", lambda *_: 0)
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    mallopt(_M_TRIM_THRESHOLD, 256 << 20)


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


@dataclass(slots=True)
class _Block:
    memory: Array
    batch: int = 0
    """The last that it was taken for."""
    view: Callable[[], Array | None] = lambda: None
    """The worker's own, which a `collate_fn` may keep."""


class Sender:
    """One worker's blocks."""

    def __init__(self, receiver: int, in_flight: int) -> None:
        self._receiver, self._lifetime = receiver, in_flight + _HELD_BATCHES
        self._blocks: dict[_Key, _Block] = {}
        self._numbers, self._batch = itertools.count(), 0
        self._new: dict[_Key, Any] = {}
        self._taken: dict[int, _Key] = {}
        """For the present batch, by address."""

    def empty(self, shape: Sequence[int], like: Any) -> Any:
        nbytes = shape[0] * like.nbytes
        if nbytes <= _INLINE_BYTES:
            return like.new_empty(shape)
        storage = torch.from_numpy(self._take(nbytes)[1]).untyped_storage()
        return like.new_empty(0).set_(storage, 0, shape)

    def pack(self, batch: Any) -> object:
        """What unpickles as `batch` in the loop's process."""
        storages: dict[int, tuple[Any, _Call | None]] = {}

        def reduce(tensor: Any) -> Any:
            if _is_plain(tensor):
                storage = tensor.untyped_storage()
                if id(storage) not in storages:
                    storages[id(storage)] = storage, self._send(storage, tensor.nbytes)
                if sent := storages[id(storage)][1]:
                    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
                    return _tensor, (sent, tensor.dtype, place)
            return reduce_tensor(tensor)

        pickler = ForkingPickler(stream := io.BytesIO())
        pickler.dispatch_table[torch.Tensor] = reduce
        try:
            pickler.dump(batch)
        finally:
            del pickler.dispatch_table  # Its cycle would hold the batch's blocks.
        message: object = stream.getvalue()
        if stream.tell() > 2 * _INLINE_BYTES:
            key, view = self._take(stream.tell())
            view[:] = np.frombuffer(message, np.uint8)  # type: ignore[call-overload]
            message = self._lend(_lease, key, len(view))
        self._batch += 1
        self._taken.clear()
        old = [k for k, block in self._blocks.items() if block.batch < self._batch - self._lifetime]
        for key in old:
            del self._blocks[key]
        new, self._new = self._new, {}
        return _Call(_unpack, _Call(_update, self._receiver, new, old), message)

    def _send(self, storage: Any, used: int) -> _Call | None:
        """None leaves to torch what the class holds on to, which torch shares once and for all."""
        address, nbytes = storage.data_ptr(), storage.nbytes()
        if (key := self._taken.pop(address, None)) is None:
            if not nbytes or storage.is_shared():
                return None
            if nbytes <= _INLINE_BYTES:
                return _Call(_inline, ctypes.string_at(address, nbytes))
            if nbytes > 16 * used or hasattr(storage, "_h5prefetch_sent"):
                return None
            storage._h5prefetch_sent = True
            key, view = self._take(nbytes)
            ctypes.memmove(view.ctypes.data, address, nbytes)
        return self._lend(_leased, key, nbytes)

    def _lend(self, function: Callable[..., Any], key: _Key, nbytes: int) -> _Call:
        self._blocks[key].memory[0] = _LENT
        return _Call(function, self._receiver, key, nbytes)

    def _take(self, nbytes: int) -> tuple[_Key, Array]:
        size = _HEADER_BYTES + nbytes
        free = (
            key
            for key, block in self._blocks.items()
            if size <= len(block.memory) <= 3 * size
            and block.memory[0] == _FREE
            and block.view() is None
        )
        block = self._blocks[key := next(free, None) or self._make(size)]
        view = block.memory[_HEADER_BYTES:size]
        block.batch, block.view = self._batch, weakref.ref(view)
        self._taken[view.ctypes.data] = key
        return key, view

    def _make(self, size: int) -> _Key:
        key, descriptor = (os.getpid(), next(self._numbers)), libc.memory_file("h5prefetch-batch")
        try:
            # Batches may differ in size, and pages that stay untouched cost nothing.
            os.ftruncate(descriptor, size + size // 2)
            self._blocks[key], self._new[key] = _Block(_map(descriptor)), DupFd(descriptor)
        finally:
            os.close(descriptor)
        start = ctypes.c_void_p(self._blocks[key].memory.ctypes.data)
        _libc.madvise(start, ctypes.c_size_t(size), _MADV_POPULATE_WRITE)  # It saves the faults.
        return key


class BlockReceiver:
    """The blocks of one iterator's workers. A batch outlasts it, and then holds only its own."""

    def __init__(self) -> None:
        self.blocks: dict[_Key, Array] = {}
        _receivers[id(self)] = self


_receivers: "weakref.WeakValueDictionary[int, BlockReceiver]" = weakref.WeakValueDictionary()
_lent: dict[int, Array] = {}


def _update(receiver: int, new: dict[Any, Any], old: list[Any]) -> None:
    blocks = _receivers[receiver].blocks
    for key, passed in new.items():
        descriptor = passed.detach()
        try:
            blocks[key] = _map(descriptor)
        finally:
            os.close(descriptor)
    for key in old:
        del blocks[key]


def _unpack(_: None, message: Any) -> Any:
    return pickle.loads(message)


def _lease(receiver: int, key: _Key, nbytes: int) -> Array:
    memory = _receivers[receiver].blocks[key]
    view = memory[_HEADER_BYTES : _HEADER_BYTES + nbytes]
    _lent[id(memory)] = memory
    weakref.finalize(view, _release, id(memory), os.getpid()).atexit = False
    return view


def _release(number: int, pid: int) -> None:
    memory = _lent.pop(number)
    if pid == os.getpid() and memory[0] == _LENT:
        memory[0] = _FREE


def _leased(receiver: int, key: _Key, nbytes: int) -> Any:
    return torch.from_numpy(_lease(receiver, key, nbytes)).untyped_storage()


def _inline(data: bytes) -> Any:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone().untyped_storage()


def _tensor(storage: Any, dtype: Any, place: tuple[Any, ...]) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *place)


def _map(descriptor: int) -> Array:
    """Unlike `mmap`'s, this mapping keeps no descriptor, so any number of batches can be kept."""
    name, size = f"/proc/self/fd/{descriptor}", os.fstat(descriptor).st_size
    memory: Array = torch.from_file(name, True, size, dtype=torch.uint8, device="cpu").numpy()
    return memory


def _before_fork() -> None:
    for memory in list(_lent.values()):
        memory[0] = _FORKED


def _in_child() -> None:
    for receiver in list(_receivers.values()):
        receiver.blocks.clear()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg())
    )


class _Thread(threading.local):
    fetching = False
    sender: Sender | None = None


thread = _Thread()


@contextlib.contextmanager
def collating(sender: Sender | None) -> Iterator[None]:
    outer, thread.fetching, thread.sender = (thread.fetching, thread.sender), True, sender
    try:
        yield
    finally:
        thread.fetching, thread.sender = outer


_stack_tensors = default_collate_fn_map[torch.Tensor]
_stack_arrays = default_collate_fn_map[np.ndarray]
_SCALARS = np.bool_, np.number, np.object_
_stack_scalars = default_collate_fn_map[_SCALARS]
_PLAIN_SCALARS = {np.uint8, np.int16, np.int32, np.int64, np.float32, np.float64}
_TORCHS = "torch.utils.data._utils.collate"


def _collate_tensors(batch: Any, **options: Any) -> Any:
    first = batch[0]
    if thread.sender and _is_plain(first) and all(each.shape == first.shape for each in batch):
        return torch.stack(batch, 0, out=thread.sender.empty((len(batch), *first.shape), first))
    return _stack_tensors(batch, **options)


def _collate_arrays(batch: Any, **options: Any) -> Any:
    first = batch[0]
    if thread.fetching and first.nbytes <= _SMALL_SAMPLE_BYTES and first.dtype.kind in "biuf":
        alike = {type(a) is np.ndarray and a.flags.carray and (a.dtype, a.shape) for a in batch}
        if (
            first.ndim < 3
            and first.size
            and alike == {(first.dtype.newbyteorder("="), first.shape)}
        ):
            return torch.tensor(np.array(batch))
    return _stack_arrays(batch, **options)


def _collate_scalars(batch: Any, **options: Any) -> Any:
    if thread.fetching and len(kinds := set(map(type, batch))) == 1 and kinds <= _PLAIN_SCALARS:
        return torch.tensor(np.array(batch))
    return _stack_scalars(batch, **options)


# This table is how torch lets `default_collate` be extended, also inside a user's `collate_fn`.
for _kind, _collate in (
    (torch.Tensor, _collate_tensors),
    (np.ndarray, _collate_arrays),
    (_SCALARS, _collate_scalars),
):
    if default_collate_fn_map[_kind].__module__ == _TORCHS:
        default_collate_fn_map[_kind] = _collate
