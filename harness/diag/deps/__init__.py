"""dep-gen: the graph of one step's operators."""
