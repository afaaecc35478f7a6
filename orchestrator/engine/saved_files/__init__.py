"""Reads the files that a script has saved. Nothing in them is ever run."""
