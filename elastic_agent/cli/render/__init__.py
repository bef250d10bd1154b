"""What the commands print: logs, listings, the live view and the report."""
