"""Provides helpers that do not depend on RL: files, hashes, processes, HTTP and plug-ins."""
