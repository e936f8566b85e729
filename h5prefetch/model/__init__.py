"""Plain values that the daemon and its clients share, and what both know of this machine."""
