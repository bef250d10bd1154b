"""The driver's decisions in in-place mode, where the surviving workers keep their processes."""
