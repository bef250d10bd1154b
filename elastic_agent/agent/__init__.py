"""The agent: one actor for each GPU, which sends heartbeats, runs the worker's process and stores its files."""
