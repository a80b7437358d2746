"""Generation on a Splitfill server for TRL's GRPOTrainer, without vLLM. Unlike `splitfill`, it imports torch.

GRPOTrainer(model, ..., rollout_func=Rollouts(client), callbacks=[PushWeights(client)])
"""

from splitfill.trl._push import PushWeights
from splitfill.trl._rollouts import Rollouts

__all__ = ["PushWeights", "Rollouts"]
