"""Nodes and their processes. Imports nothing of `elastic_agent`."""
