"""Submits jobs and reaches running ones, for both the command line and `elastic_agent.submit`."""
