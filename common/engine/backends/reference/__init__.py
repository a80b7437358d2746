"""Every operator in plain torch: the interface, the fallback, and what the fast ones are tested against."""
