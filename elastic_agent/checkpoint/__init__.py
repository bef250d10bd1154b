"""Writes and reads sharded checkpoints without any collective. `catalog` is the one module that needs no torch."""
