"""Runs a user's own agent against the served policy, and records its calls as episodes."""
