"""The files that a job's scripts write: finding them on a node, storing them, and putting them back."""
