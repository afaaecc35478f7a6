"""Reads the loss logs that people already have."""
