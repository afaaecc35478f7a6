"""What a launch found, for people and for programs."""
