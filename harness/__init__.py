"""Lockstep. This module imports no torch, so that a config is checked before torch loads."""

__version__ = "0.1.0"
