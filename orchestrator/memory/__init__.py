"""Memory for each device, by arithmetic alone. docs/memory.md gives the rules."""
