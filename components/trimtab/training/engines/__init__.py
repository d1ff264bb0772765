"""Training engines, which own the optimizer: plain PyTorch and DeepSpeed."""
