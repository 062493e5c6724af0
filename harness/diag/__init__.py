"""Diagnostics, each a recorder and a pure analysis; the watchdog; fault injection."""
