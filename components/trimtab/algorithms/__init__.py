"""The maths of RL: advantages, losses, filters and the presets that combine them."""
