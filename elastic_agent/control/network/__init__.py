"""Finds network partitions, and chooses the nodes that go on training."""
