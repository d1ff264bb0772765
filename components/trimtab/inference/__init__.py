"""Samplers, which turn prompt ids into reply ids and their log-probabilities."""
