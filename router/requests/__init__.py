"""A client's call, from its checks to the parts of its reply."""
