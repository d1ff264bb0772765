"""Compares methods or settings over several seeds, from one warm start and at one budget."""
