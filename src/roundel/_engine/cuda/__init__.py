"""What the engine needs for CUDA tensors: the rank's GPU, a stream, and a connection."""
