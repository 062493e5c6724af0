"""Loads, probes and saves Hugging Face models, with packed attention and adapters."""
