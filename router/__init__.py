"""The router: API front ends, text in and out, placement and attempts. Not public."""
