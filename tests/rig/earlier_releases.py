"""Writes records that only earlier releases wrote, for tests that they can still be read."""

from elastic_agent.storage.output_index import OutputIndex


def write_output_index(storage, run, keys):
    storage.put(f"runs/{run.number:06d}/outputs.json", OutputIndex(keys=keys).to_json())
