"""Submitting from Python, through the Ray cluster that the program is connected to."""
