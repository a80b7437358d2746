"""The context-parallel prefill group. Not public."""
