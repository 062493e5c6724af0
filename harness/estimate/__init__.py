"""Measures what one rank's step needs, on fake tensors."""
