"""From users' files to each rank's micro-batches: readers, the plan, the loader and collators."""
