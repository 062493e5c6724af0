"""What is specific to each draft method."""
