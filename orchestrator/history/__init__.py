"""Nights, trends and goldens: a launch set beside earlier ones."""
