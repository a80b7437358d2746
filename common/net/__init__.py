"""Links between services, and who may use them."""
