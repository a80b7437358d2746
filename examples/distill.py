"""Saves a teacher's top-k at every position of some texts, as targets for a student.

python examples/distill.py OUTPUT.npz [GRPC_ADDRESS]
"""

import sys

import numpy as np

from splitfill import Client, ScoreOptions

TEXTS = ["The quick brown fox jumps over the lazy dog.", "Water boils at 100 degrees Celsius."]
TOP_K, TEMPERATURE = 32, 2.0

if __name__ == "__main__":
    with Client(*sys.argv[2:]) as client:
        # Nothing predicts position 0, so the targets start at 1: row i follows the first i + 1 tokens.
        scores = client.score_batch(TEXTS, ScoreOptions(start=1, top_k=TOP_K, mode="tempered", temperature=TEMPERATURE))
    columns = ("token_ids", "top_ids", "top_logprobs")
    arrays = {name: np.concatenate([getattr(each, name) for each in scores]) for name in columns}
    np.savez(sys.argv[1], lengths=[len(each) for each in scores], **arrays)
    covered = np.exp(arrays["top_logprobs"]).sum(axis=1).mean()
    print(f"Saved {len(arrays['token_ids'])} positions. The top {TOP_K} hold {covered:.0%} of the probability.")
