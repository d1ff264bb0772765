"""What happens to a model after its run: registration, the gate, pruning and serving."""
