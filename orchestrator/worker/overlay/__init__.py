"""Sends what a script writes outside its run's folder to a copy inside it, and lets the script read that back."""
