"""Reads and encodes a job's stored metrics and timeline. docs/reference/formats.md gives the format."""
