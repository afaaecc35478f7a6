"""Planted faults and correct pairs: what twinrun catches, beside what the usual rules catch."""
