"""The run folder's format. docs/formats.md describes it."""
