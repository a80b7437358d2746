"""The HTTP API. Each dialect translates to and from the one internal request."""
