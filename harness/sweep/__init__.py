"""Plans and runs the jobs of a grid or a search."""
