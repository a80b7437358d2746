"""A service as a process: its life, its probes, and a worker's step loop."""
