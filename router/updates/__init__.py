"""What a trainer changes in a cluster: its weights and adapters, and whether it runs."""
