"""Carries training settings across a resume: the user's changes take effect, and training's own changes are kept."""

from elastic_agent.training.settings.record import TrainingSettings

__all__ = ["TrainingSettings"]
