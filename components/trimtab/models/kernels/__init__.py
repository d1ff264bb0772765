"""Tensor routines for speed and memory. Each matches a standard PyTorch path, up to rounding."""
