"""The real control and capacity policies over a spot trace, on a virtual clock. See docs/reference/simulate.md."""
