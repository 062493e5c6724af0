"""The paths, readers and writers of run and sweep folders; opening users' files."""
