"""The SFT and RL trainers, with their engines, checkpoints, metrics and collapse guard."""
