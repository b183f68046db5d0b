"""PyTorch's place for the options of data parallelism."""
