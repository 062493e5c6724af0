"""Losses that train a language model itself: SFT and DPO."""
