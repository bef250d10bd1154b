"""Sums gradients and buffers across ranks, with DDP or FSDP2, so that the world size does not change the result."""
