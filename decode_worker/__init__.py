"""The decode worker. Not public."""
