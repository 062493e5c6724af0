"""The training loop, the interfaces of losses and observers, optimisers and checkpointing."""
