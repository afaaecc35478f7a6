"""The memory estimate beside what torch's memory tracker measures."""
