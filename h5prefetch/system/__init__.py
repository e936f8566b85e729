"""What Linux gives this process: memory, limits, and the state of files and threads."""
