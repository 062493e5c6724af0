"""Faults on purpose, to see that a cluster's alarms and recovery work before they are needed."""
