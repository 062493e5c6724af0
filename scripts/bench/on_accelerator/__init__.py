"""`scripts/bench/accelerator`."""
