"""What twinrun imposes on a run from outside."""
