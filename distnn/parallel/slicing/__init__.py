"""The parts of tensor parallelism. `distnn.parallel.tensor_parallel` puts them together."""
