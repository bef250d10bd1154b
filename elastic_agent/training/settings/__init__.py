"""Training settings across a resume: what the user changed takes effect, and what training changed is kept."""

from elastic_agent.training.settings.record import TrainingSettings

__all__ = ["TrainingSettings"]
