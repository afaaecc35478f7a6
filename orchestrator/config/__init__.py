"""The typed config, and how YAML files and overrides become one."""
