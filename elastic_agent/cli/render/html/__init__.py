"""The page that `elastic-train report` writes. It has no script, and refers to nothing outside itself."""
