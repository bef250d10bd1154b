"""Data that is too large to index. docs/data.md is the manual."""
