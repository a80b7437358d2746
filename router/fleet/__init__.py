"""The workers, and the attempts that run on them."""
