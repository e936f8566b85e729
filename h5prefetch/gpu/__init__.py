"""Everything that knows CUDA. Host batches load none of it."""
