"""What is kept for each token and where, on integers alone."""
