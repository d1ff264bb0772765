"""The vLLM sampler. vLLM has its own Python environment, so all calls go over HTTP."""
