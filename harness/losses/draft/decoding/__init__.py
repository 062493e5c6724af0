"""Speculative decoding with a trained draft, and its measurement."""
