"""Composes configs with Hydra, checks them with pydantic, and compares recorded ones."""
