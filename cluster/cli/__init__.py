"""The `warmfront` command."""
