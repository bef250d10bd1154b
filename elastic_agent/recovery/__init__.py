"""What a worker does to survive a loss or admit a newcomer. `protocol` decides, and the other modules act."""
