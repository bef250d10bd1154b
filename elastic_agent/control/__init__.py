"""The driver's decisions: (state, event, time) -> actions. No Ray, torch, clock or I/O."""
