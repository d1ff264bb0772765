"""The local sampler for GPUs: a pool of keys and values, and decoding as a CUDA graph."""
