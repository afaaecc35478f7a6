"""A small training package, which can be started in many ways."""
