"""Follows the stages of a pipeline, so that together they are recorded as one model."""
