"""The policy and the critic: loading, log-probabilities, LoRA and export."""
