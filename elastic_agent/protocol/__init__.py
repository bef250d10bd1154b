"""The messages and records that cross a process boundary or are stored. They need neither Ray nor torch."""
