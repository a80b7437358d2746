"""What the commands of cli.py do. Each is imported when it runs, so that --help needs none."""
