"""The `elastic-train` command."""
