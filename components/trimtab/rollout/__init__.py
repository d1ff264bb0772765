"""Runs episodes: actors write the replies, and environment workers act on them."""
