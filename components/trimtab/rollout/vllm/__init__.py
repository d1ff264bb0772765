"""vLLM as a sampler. It has an environment of its own, so all goes over HTTP."""
