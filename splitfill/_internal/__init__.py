"""Generated stubs of the protocol between services. Not public."""
