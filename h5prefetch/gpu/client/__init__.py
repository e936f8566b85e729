"""Pinned and device batches, in the training process."""
