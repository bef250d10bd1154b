"""The driver and worker actors, and the client that reaches them."""
