"""Ranks and devices: rendezvous, collectives, DDP, FSDP, precision and fast paths."""
