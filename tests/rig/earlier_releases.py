"""Records that only earlier releases write."""

from elastic_agent.storage.output_index import OutputIndex


def write_output_index(storage, run, keys):
    storage.put(f"runs/{run.number:06d}/outputs.json", OutputIndex(keys=keys).to_json())
