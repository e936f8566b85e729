"""Host and CUDA memory, and the handles that share it between processes."""
