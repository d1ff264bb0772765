"""Tensor routines that make the prefix tree fast. Each equals a stock PyTorch path."""
