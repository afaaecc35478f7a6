"""Explanations and pictures of a difference. Nothing here can change a verdict."""
