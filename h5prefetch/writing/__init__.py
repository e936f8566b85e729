"""`Writer`: batches into an ordinary HDF5 dataset."""
