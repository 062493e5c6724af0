# Each rank holds a part of the target's layers, and gathers one layer at a time.
kind: sharded
shard_size: null # ranks that share one copy; null is all, or a group of parallel=hsdp
