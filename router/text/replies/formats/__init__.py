"""One file for each format. docs/tools.md explains the keys."""
