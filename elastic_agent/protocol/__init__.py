"""What crosses a process boundary or is stored. No Ray, no torch."""
