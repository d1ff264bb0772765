"""The environment contract and the built-in environments."""
