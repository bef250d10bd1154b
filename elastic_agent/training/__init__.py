"""What runs inside the training script. No Ray."""
