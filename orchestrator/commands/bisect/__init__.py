"""The `bisect` command: finds the commit or the release at which a pair goes wrong."""
