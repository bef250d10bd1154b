"""Folders that a script saves in, kept in storage as consistent versions."""
