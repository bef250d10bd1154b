"""Adapters for other frameworks. Each is imported only when the script imports its framework."""
