"""Batches in recycled memory are the user's own, and that memory is bounded."""

import gc
import os
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from dropin_classes import compare
from processes import descriptors
from torch.utils import data as td

from h5prefetch import DataLoader

Pair = namedtuple("Pair", "first second")
pytestmark = pytest.mark.filterwarnings("ignore:.*NumPy array is not writable")


class Images(td.Dataset):
    def __len__(self):
        return 120

    def __getitem__(self, index):
        return np.full((3, 64, 64), index, "f4"), index


def blocks():
    """Those that this process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "h5prefetch-batch" in line}


def test_kept_batches_are_never_overwritten_and_take_no_descriptors():
    before = len(descriptors())
    kept = [images[1:].numpy() for images, _ in DataLoader(Images(), 2, num_workers=2)]
    assert [np.unique(images).tolist() for images in kept] == [[n] for n in range(1, 120, 2)]
    assert len(descriptors()) < before + 8
    del kept
    assert not blocks()


def test_memory_is_recycled_and_kept_labels_hold_none():
    most, kept = 0, []
    for images, labels in DataLoader(Images(), 2, num_workers=1):
        assert images[:, 0, 0, 0].tolist() == labels.tolist()
        most = max(most, len(blocks()))
        kept.append(labels)
    del images
    # Two in flight, one in hand and the one before. Blocks never reused would linger, nine at once.
    assert 1 <= most <= 4
    assert not blocks()


def test_a_forked_child_keeps_its_batch():
    batches, (ours, theirs) = iter(DataLoader(Images(), 2, num_workers=1)), os.pipe()
    images, _ = next(batches)
    if not (pid := os.fork()):
        os.read(ours, 1)
        os._exit(int(images.numpy().max()))
    del images
    assert sum(1 for _ in batches) == 59
    os.write(theirs, b"x")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
    os.close(ours), os.close(theirs)


def test_epochs_that_are_broken_off_leave_nothing_behind():
    loader = DataLoader(Images(), 2, True, num_workers=1, persistent_workers=True)
    for _ in range(20):
        images, labels = next(iter(loader))
        assert images[:, 0, 0, 0].tolist() == labels.tolist()
    assert len(blocks()) <= 8
    del loader, images
    gc.collect()
    assert not blocks()


class Mixes:
    """It keeps the batch before, which it has already handed on."""

    last = None

    def __call__(self, samples):
        before, self.last = self.last, td.default_collate(samples)[0]
        return self.last, self.last if before is None else before + 0


def views(samples):
    images = torch.from_numpy(np.stack([image for image, _ in samples]))
    return Pair(images.permute(0, 2, 3, 1), {"half": images[:, 1:], "none": images[:0]})


def odd(samples):
    images = td.default_collate(samples)[0]
    return images.bool(), images.to(torch.complex64).conj().resolve_conj(), images.numpy(), "text"


@pytest.mark.parametrize("collate", [Mixes(), views, odd, list])
def test_any_collate_fn_gives_torchs_batches(collate):
    compare(lambda: td.Subset(Images(), range(40)), 4, num_workers=1, collate_fn=collate, epochs=1)


def test_views_still_share_their_memory():
    whole, parts = next(iter(DataLoader(Images(), 2, num_workers=1, collate_fn=views)))
    whole += 1
    assert parts["half"][0].unique().tolist() == [1]


ROW = np.arange(6.0)
SAMPLES = {
    "small": [ROW, ROW + 1],
    "two types": [ROW.astype("f4"), ROW],
    "two shapes": [np.ones(9000), ROW],
    "backwards": [ROW[::-1]] * 2,
    "big-endian": [ROW.astype(">f4")] * 2,
    "long": [ROW.astype("g")] * 2,
    "no axes": [np.array(1), np.array(2)],
    "with a tensor": [ROW, torch.ones(6)],
    "with a gradient": [torch.ones(9000, requires_grad=True)] * 2,
    "permuted": [torch.ones(64, 64, 3).permute(2, 0, 1)] * 2,
    "scalars": [np.int16(1), np.int16(2)],
    "two kinds of scalar": [np.int16(1), np.float32(2)],
}


@pytest.mark.parametrize("workers", [0, 1])
def test_collating_gives_torchs_results_and_errors(workers):
    def outcomes(kind):
        samples = [sample for pair in SAMPLES.values() for sample in pair]
        batches = iter(kind(samples, 2, num_workers=workers))
        for name in SAMPLES:
            try:
                batch = next(batches)
                yield name, batch.dtype, batch.stride(), batch.tolist()
            except Exception as error:
                yield name, type(error), str(error).strip().splitlines()[-1]

    assert list(outcomes(DataLoader)) == list(outcomes(td.DataLoader))
