"""The connection: finding or starting a daemon, a window's client end, leases and forks."""
