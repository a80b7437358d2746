"""Everything that needs torch: models, KV pool, attention, head and sampler."""
