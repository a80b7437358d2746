"""Ranks passages by how sure the model is that each answers a question.

python examples/rerank.py [GRPC_ADDRESS]
"""

import sys

from splitfill import Client

QUESTION = "At what temperature does water boil?"
PASSAGES = [
    "The Eiffel Tower was finished in 1889 and stands in Paris.",
    "At sea level, water boils at 100 degrees Celsius.",
    "Ice is less dense than liquid water, so it floats.",
]


if __name__ == "__main__":
    with Client(*sys.argv[1:]) as client:
        for each in client.rerank(QUESTION, PASSAGES):
            print(f"{each.relevance_score:.4f}  {PASSAGES[each.index]}")
