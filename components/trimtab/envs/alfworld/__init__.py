"""ALFWorld: household tasks, on the original TextWorld engine."""
