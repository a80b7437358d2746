"""Generated stubs of the public gRPC API."""
