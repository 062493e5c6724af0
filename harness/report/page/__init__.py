"""The HTML pages of a run, a sweep, dep-gen and scope-stats."""
