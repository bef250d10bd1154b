"""Data that is too large to index. docs/reference/data.md is the manual."""
