"""The driver's decisions in restart mode, where any change of the world size restarts every worker."""
