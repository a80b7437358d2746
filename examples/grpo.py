"""Teaches a model to answer in digits, with TRL's GRPOTrainer on the CPU and rollouts from Splitfill.

python examples/grpo.py [MODEL] [STEPS]

After each update it checks that the server scores the step's rollouts as the trainer's model does.
"""

import os
import sys
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer that is made
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"  # its warning that rollout_func may change

import numpy as np
import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from splitfill import Client, LocalCluster, ScoreOptions, Settings
from splitfill.trl import PushWeights, Rollouts

MODEL, STEPS, TOLERANCE = "distilbert/distilgpt2", 20, 1e-3
THINGS = ["apples", "books", "cars", "dogs", "houses", "players", "songs", "trees"]


def digits(completions, **_):
    """The reward: the share of characters that are digits."""
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


class Report(TrainerCallback):
    """It goes after PushWeights, so it sees the server after the update."""

    def __init__(self, client):
        self.client, self.rollouts, self.sequences = client, Rollouts(client), []

    def rollout(self, prompts, trainer):
        result = self.rollouts(prompts, trainer)
        self.sequences = [a + b for a, b in zip(result["prompt_ids"], result["completion_ids"], strict=True)]
        return result

    @torch.no_grad()
    def on_log(self, args, state, control, model, logs, **_):
        if "reward" not in logs:
            return
        difference, scores = 0.0, self.client.score_batch(self.sequences, ScoreOptions(start=1))
        for served, tokens in zip(scores, self.sequences, strict=True):
            own = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)[range(len(served)), tokens[1:]]
            difference = np.max([difference, *np.abs(served.logprobs - own.numpy())])
        print(f"step {state.global_step:3}  reward {logs['reward']:.3f}  largest difference {difference:.1e}")
        if not difference <= TOLERANCE:
            sys.exit("The server's scores differ from the trainer's.")


def main(model=MODEL, steps=STEPS):
    settings = Settings(model, port=0, grpc_port=0, device="cpu", kv_tokens=2048, allow_updates=True)
    with (
        LocalCluster(settings) as cluster,
        Client(cluster.grpc_address) as client,
        tempfile.TemporaryDirectory() as out,
    ):
        config = GRPOConfig(
            output_dir=out,
            max_steps=int(steps),
            learning_rate=5e-5,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=6,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            disable_dropout=True,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
        )
        report = Report(client)
        trainer = GRPOTrainer(
            model,
            reward_funcs=digits,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": [f"The number of {thing} is" for thing in THINGS]}),
            rollout_func=report.rollout,  # Rollouts(client) is enough without the report
            callbacks=[PushWeights(client), report],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
