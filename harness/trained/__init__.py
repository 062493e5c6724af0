"""Uses the weights of a recorded run: export, evaluation and embedding."""
