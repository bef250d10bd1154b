"""Gets nodes for jobs, prices them, and watches for preemption notices. It imports nothing of `elastic_agent`."""
