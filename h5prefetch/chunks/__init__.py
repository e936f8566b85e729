"""Chunk grids, indexes and filters. No files, and no h5py."""
