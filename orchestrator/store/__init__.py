"""Finished runs: what decides them, where they are kept, and when they may be used again."""
