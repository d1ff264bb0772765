"""Prompts, reply formats, chat templates and tokenization."""
