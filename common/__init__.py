"""What the services share. Not public."""
