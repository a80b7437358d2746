"""How a prompt's time to first token falls as a prefill group grows."""
