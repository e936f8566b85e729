"""Shuffled, zero-copy training batches from HDF5 files larger than memory."""

from h5prefetch.errors import Error

__all__ = ["Error"]
