"""Where a draft's target runs: on each rank, sharded, or on a vLLM server."""
