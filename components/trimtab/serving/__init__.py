"""Serves a policy through the OpenAI and Anthropic APIs, in training and in `trimtab serve`."""
