"""The driver: one actor for each job, which feeds events to `control` and carries out its decisions."""
