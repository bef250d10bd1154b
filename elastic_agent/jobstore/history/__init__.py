"""Reads and encodes a job's stored metrics and timeline. docs/monitoring.md gives the format."""
