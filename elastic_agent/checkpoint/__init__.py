"""Sharded checkpoints, written without a collective. Only `catalog` loads without torch."""
