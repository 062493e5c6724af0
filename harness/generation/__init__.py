"""Generates text, locally or on a server: prompts, sampling, stop tokens and KV caches."""
