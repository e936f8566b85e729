"""Samples to chunks, the window and the cache. No I/O, clock or threads."""
