"""What runs inside a rank. It needs only the standard library and torch."""
