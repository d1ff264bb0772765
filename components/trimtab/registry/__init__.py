"""The model registry: versions, promotion, lineage, pruning and serving."""
