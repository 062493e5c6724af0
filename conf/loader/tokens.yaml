# As many examples per step as fit a budget. The first that does not fit starts the next step.
unit: tokens
tokens: 2048 # per optimiser step, over all ranks
batch_size: null
