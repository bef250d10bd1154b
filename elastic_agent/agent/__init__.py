"""The agent: the Ray actor that starts a worker's process on a node, watches it, and talks to the driver for it."""
