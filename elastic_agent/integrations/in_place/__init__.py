"""Lets a framework's training recover in place, without leaving the framework's loop. See docs/architecture.md."""
