"""torch's `DataLoader` over an unchanged h5py class, with the same batches sooner.

`loader` and `iterators` attach to torch, and run a `fetcher` wherever batches are made. Workers
collate into recycled memory (`handover`). While a batch is fetched, `hooks` answer h5py's opens and
lookups from what is known of the `files`, and offer its `reads` to a `reader`. That makes them
itself (`decoding`), or asks the daemon (`inference`, `requests`) where `costs` says that it pays.
`foresight` prefetches what the sampler's `order` and the `knowledge` of earlier samples predict.
"""
