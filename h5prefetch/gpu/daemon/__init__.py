"""GPU memory in the daemon, and the uploads that fill it."""
