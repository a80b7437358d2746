"""Starts a cluster with two prefill ranks, scores a text, and streams its continuation."""

import sys

from rich.console import Console
from rich.text import Text

from splitfill import Client, LocalCluster, Sampling, Scores, Settings, StartupError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The capital of France is Paris, and the capital of Italy is Rome. The capital of Spain is broccoli. "
    "Water boils at 100 degrees Celsius, and it freezes at"
)
# A token gets the first style whose surprise, in nats, it stays under.
STYLES = [(1.0, "green"), (3.0, "yellow"), (7.0, "dark_orange"), (float("inf"), "bold white on red")]


def coloured(scores: Scores) -> Text:
    text = Text()
    for piece, logprob in zip(scores.texts or [], scores.logprobs, strict=True):
        # Nothing predicts the first token: its logprob is NaN.
        text.append(piece, next((style for limit, style in STYLES if -logprob < limit), "dim"))
    return text


def main(model: str) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(f"Starting {model} with two prefill ranks and a decode worker ...")
    with LocalCluster(Settings(model, cp=2, port=0, grpc_port=0)) as cluster, Client(cluster.grpc_address) as client:
        scores = client.score(TEXT)
        console.print("\nColoured by surprise, from expected (green) to unexpected (red):\n", style="bold")
        console.print(coloured(scores))
        console.print(f"\nPerplexity {scores.perplexity:.2f} over {len(scores) - 1} tokens.")
        console.print("\nContinuation:\n", style="bold")
        console.print(TEXT, style="dim", end="", soft_wrap=True)
        for update in client.stream(TEXT, Sampling(max_tokens=40, temperature=0)):
            console.print(update.text, end="", soft_wrap=True)
        console.print()


if __name__ == "__main__":
    try:
        main(sys.argv[1] if len(sys.argv) > 1 else MODEL)
    except StartupError as error:
        sys.exit(f"Error: {error}")
