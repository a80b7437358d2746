class UnsupportedError(Exception):
    """Its text is a reason, and follows "The model cannot be served, since"."""
