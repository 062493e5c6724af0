"""Ends a job that hangs, and names the rank that caused it."""
