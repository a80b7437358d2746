"""The public APIs. Each translates to and from the one internal request."""
