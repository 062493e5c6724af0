"""What people read: the metrics file, the console, W&B, rankings and HTML pages."""
