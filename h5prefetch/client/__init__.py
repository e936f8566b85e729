"""What runs in the training process. It loads neither h5py nor CUDA for host batches."""
