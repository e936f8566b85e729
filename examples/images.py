"""Train a small classifier from a compressed HDF5 file, alone or on several ranks.

    python examples/images.py bars.h5
    torchrun --standalone --nproc-per-node 2 examples/images.py bars.h5

The file is made if it does not exist. With `--checkpoint FILE`, a second run goes on from there.
"""

import argparse
import os
from pathlib import Path

import h5py
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import h5prefetch

SIDE = 16


def make_file(path, count=2048):
    """Noisy images with one bright row. The label is which quarter of the image it is in."""
    rng = np.random.default_rng(0)
    rows = np.sort(rng.integers(0, SIDE, count))  # Sorted by class, so the shuffle matters.
    images = rng.integers(0, 128, (count, SIDE, SIDE), np.uint8)
    images[np.arange(count), rows] += 127
    with h5py.File(path, "w") as file:
        file.create_dataset("images", data=images, compression="gzip")
        file["labels"] = rows * 4 // SIDE


def make_loader(path):
    data = h5prefetch.Dataset(path, ("images", "labels"))
    return h5prefetch.Loader(data, batch_size=64, shuffle=True, seed=0, shard=True, output="torch")


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(SIDE * SIDE, 32), nn.ReLU(), nn.Linear(32, 4))
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    return model, torch.optim.SGD(model.parameters(), lr=0.3)


def train_epoch(model, optimizer, loader):
    losses = []
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images / 255 - 0.25), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train(path, epochs, checkpoint, leader):
    loader, (model, optimizer) = make_loader(path), make_model()
    bare, first = getattr(model, "module", model), 0
    if checkpoint and checkpoint.exists():
        saved = torch.load(checkpoint)
        bare.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        first = saved["epochs"]
    for epoch in range(first, epochs):
        losses = train_epoch(model, optimizer, loader)
        if leader:
            print(f"epoch {epoch}: loss {np.mean(losses):.4f}")
        if leader and checkpoint:
            saved = {"model": bare.state_dict(), "loader": loader.state_dict(), "epochs": epoch + 1}
            torch.save(saved, checkpoint)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, nargs="?", default=Path("bars.h5"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint", type=Path)
    options = parser.parse_args(arguments)
    distributed, leader = "RANK" in os.environ, os.environ.get("RANK", "0") == "0"
    if leader and not options.file.exists():
        make_file(options.file)
    if distributed:
        dist.init_process_group("gloo")
        dist.barrier()  # The file is complete before any rank opens it.
    train(options.file, options.epochs, options.checkpoint, leader)
    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
