"""One run from start to end: check its config, build its parts, resume, train and record."""
