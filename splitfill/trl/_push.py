"""The callback that keeps a server's weights equal to a trainer's."""

from typing import Any

from accelerate import PartialState
from transformers import TrainerCallback

from splitfill.client import Client
from splitfill.trl._tensors import check_whole, checkpoint_tensors


class PushWeights(TrainerCallback):
    """Sends the weights when training begins or resumes, after each step that rollouts follow, and at the end.

    The server needs --allow-updates. With several processes, the first one sends and the others wait.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        # The name of the weights on the server. None while the trainer's differ from them.
        self.version: str | None = None

    def push(self, model: Any, step: int) -> None:
        """Every process must call it."""
        check_whole(model)
        self.version, version, processes = None, f"step-{step}", PartialState()
        if processes.is_main_process:
            self._client.update_weights(checkpoint_tensors(model), version=version)
        processes.wait_for_everyone()
        self.version = version

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.push(kwargs["model"], state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.version = None
        # If rollouts come at another time, as for an evaluation, they ask for the weights.
        batches_per_rollout = args.steps_per_generation * args.num_iterations
        if state.global_step * args.gradient_accumulation_steps % batches_per_rollout == 0:
            self.push(kwargs["model"], state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self.push(kwargs["model"], state.best_global_step)
        elif self.version is None:
            self.push(kwargs["model"], state.global_step)
