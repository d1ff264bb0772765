"""Implements ALFWorld's household tasks on the original TextWorld engine."""
