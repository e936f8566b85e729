"""Asks h5py about files, in worker processes. Only `worker` and `local` import it."""
