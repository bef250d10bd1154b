"""A job's Python packages: reading the files that name them, and resolving and installing them with uv."""
