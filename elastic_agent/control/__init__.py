"""The driver's decisions: (state, event, time) -> actions, with no Ray, torch, clock or I/O. Start at machine.py."""
