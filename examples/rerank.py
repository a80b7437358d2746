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


def rerank(client: Client, question: str, passages: list[str]) -> list[tuple[float, str]]:
    """Best first, each with the probability of "Yes" against "No". The question is computed once."""
    yes, no = (client.score(word, add_special_tokens=False).token_ids[0] for word in ("Yes", "No"))
    items = [f"\nPassage: {passage}\nDoes the passage answer the question?\n" for passage in passages]
    results = client.score_labels(f"Question: {question}", items, [yes, no])
    return sorted(zip((float(result.probabilities[0]) for result in results), passages, strict=True), reverse=True)


if __name__ == "__main__":
    with Client(*sys.argv[1:]) as client:
        for relevance, passage in rerank(client, QUESTION, PASSAGES):
            print(f"{relevance:.4f}  {passage}")
