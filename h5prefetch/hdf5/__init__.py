"""HDF5 files: layouts, chunk indexes, filters, readers and the h5py fallback."""
