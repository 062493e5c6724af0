# FSDP within groups of ranks, and DDP across the groups.
kind: hsdp
shard_size: null # ranks in a group; null is those of one node
