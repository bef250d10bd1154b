"""A job's records in storage: its lease, runs, code, logs and history."""
