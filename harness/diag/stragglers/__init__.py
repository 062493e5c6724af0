"""Which rank is slow and why, and what is done about it."""
