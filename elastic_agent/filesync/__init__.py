"""A job's files: choosing which to submit, finding what the scripts write on a node, storing it, and restoring it.

Each node has its own copy of the working folder. To *stage* its changes is to copy them aside as a numbered *change
set*, which is then uploaded while training goes on. A node's change sets form its *stream*. The driver keeps a *tree*:
a stored list of files, and how far each stream has come since. `protocol/versions.py` defines these records.
"""
