"""Distances between records, the noise that rounding makes, and the limits that follow."""
