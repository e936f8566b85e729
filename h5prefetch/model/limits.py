"""What a file may declare. `docs/service.md` lists these."""

DATASET_BYTES = 1 << 50
AXIS_LENGTH = 1 << 42
"""A shuffle's tables grow with the square root of the number of samples."""
FIELD_CHUNKS = 1 << 34
FIELD_UNITS = 1 << 28
"""The cache takes 12 bytes of address space for each, whether or not it was ever written."""
ROW_CHUNKS = 1 << 22
REVERSED_LENGTH = 1 << 24
NESTED_SOURCES = 10_000
"""Visited for one request. Virtual datasets that overlap and nest multiply without end."""
LEAST_WORKER_BYTES = 1 << 30
"""What h5py may take for one request, if the budget is smaller."""
OFFSET_BYTES = 256 << 20
"""Of one part's `offsets`. A worker holds them three times over while it sends them."""
