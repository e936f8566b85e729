"""Everything that runs h5py. The daemon reaches it only through `hdf5.pool`."""
