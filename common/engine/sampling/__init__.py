"""From hidden states to tokens and scores, for prefill and decode alike."""
