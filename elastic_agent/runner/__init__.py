"""Runs a script as a worker's process."""
