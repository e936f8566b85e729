"""torch's `DataLoader` over an unchanged h5py class, with its reads served by the daemon.

`loader` and `iterators` attach to torch, and run a `fetcher` wherever batches are made. While it
fetches, `hooks` offer h5py's reads to a `reader`. That finds the dataset (`sources`), the index
(`selections`) and whether h5py would be slow (`costs`), and asks the daemon through `lanes`: from
a `window` if a `probe` has foreseen the read, and otherwise by index.
"""
