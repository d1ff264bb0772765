"""Pure maths: advantages, losses, aggregation, filters and the presets that combine them."""
