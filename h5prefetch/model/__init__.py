"""Plain values that the daemon and its clients share."""
