"""Implements the Horovod interface, whose public names are in `elastic_agent.horovod`."""
