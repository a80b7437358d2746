"""Scores a folder of Parquet files with Ray Data, and writes them again with a column of results.

python examples/ray_data.py INPUT OUTPUT [GRPC_ADDRESS]

It joins the Ray cluster that RAY_ADDRESS names, or starts one. Every node must be able to reach the server.
"""

import sys

import ray

from splitfill.data import Scorer

# Each sends a whole batch at once. With two or more, the server has work while one fetches its next batch.
SCORERS = 2

if __name__ == "__main__":
    source, target, *address = sys.argv[1:]
    scored = ray.data.read_parquet(source).map_batches(
        Scorer,
        fn_constructor_args=address,
        fn_constructor_kwargs={"bos": True},
        batch_format="pyarrow",
        batch_size=2048,
        compute=ray.data.ActorPoolStrategy(size=SCORERS),
        num_cpus=0.25,  # it mostly waits
    )
    scored.write_parquet(target)
