"""`read`, which runs in the caller's process and needs no daemon."""
