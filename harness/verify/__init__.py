"""Checks that a config gives the same gradient on any layout."""
