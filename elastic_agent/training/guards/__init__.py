"""Checks that run in a submitted job, so that a join or a resume cannot silently change the model."""

from elastic_agent.training.guards.safeguards import Safeguards

__all__ = ["Safeguards"]
