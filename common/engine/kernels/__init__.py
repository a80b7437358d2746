"""A folder of kernels for each device. plain.py defines them all, in ordinary torch."""
