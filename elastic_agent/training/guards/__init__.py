"""What a submitted job does so that a join or a resume cannot quietly change the model."""

from elastic_agent.training.guards.safeguards import Safeguards

__all__ = ["Safeguards"]
