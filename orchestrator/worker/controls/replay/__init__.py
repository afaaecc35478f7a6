"""Gives the candidate the baseline's batches, shared out over its ranks and micro-batches."""
