"""Helpers that know nothing about RL: files, hashes, processes, HTTP and plug-ins."""
