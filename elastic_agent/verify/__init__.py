"""`elastic-train verify`: a script's first steps, calm and disturbed. docs/reference/verify.md is its manual."""
