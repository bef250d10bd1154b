"""The worker's process: it waits as a spare, runs the user's script, and reports to its agent how that went."""
