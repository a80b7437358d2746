"""KV on its way between the ranks of a group, and from prefill to decode."""
