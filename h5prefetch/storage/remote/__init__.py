"""Files in object stores and behind HTTP.

A client turns what its user gave into names and `StorageOptions` (`names`, `options`,
`credentials`). Whoever reads has a `RemoteFiles` for that client (`files`), and each thread knows
whose it is working with (`current`). It opens objects with that client's options and no others
(`connections`, `cloud`, `web_bucket`, `web`, `session`), within a service's limits (`policy`),
and decides how much to fetch (`fetcher`). Fetched bytes are shared between clients by stamp
(`extents`), in memory or in the disk cache (`segments`).
"""
