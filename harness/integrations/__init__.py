"""The diagnostics, for training loops other than Lockstep's."""
