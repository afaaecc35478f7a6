"""Follows training into the processes that a script or a command starts."""
