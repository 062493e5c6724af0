"""Each rank's memory over a run: its peak, steady growth and running out."""
