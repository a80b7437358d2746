"""What an update from a folder costs a server that is streaming: its pause, and its memory.

python -m benchmarks.updates
"""

import argparse
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import hf_hub_download

from benchmarks.workloads import added_memory
from splitfill import Client, LocalCluster, Sampling, Settings

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"


def one_update(client: Client, folder: Path, mode: str) -> dict[str, float]:
    """The trainer pauses, updates and resumes. Without a mode it only updates."""
    stream = client.stream("Once upon a time", Sampling(max_tokens=2000, ignore_eos=True))
    times: list[float] = []

    def read() -> None:
        for update in stream:
            times.append(time.perf_counter())
            if any(span.version == version for choice in update.choices for span in choice.weight_versions):
                return stream.close()
        raise RuntimeError("The stream ended before the update.")

    version = str(time.time_ns())
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read)
        while len(times) < 8:
            time.sleep(0.01)
        added = [added_memory([child.pid]) for child in psutil.Process().children()]
        start = time.perf_counter()
        if mode:
            client.pause(mode)
        client.update_weights(folder, version)
        if mode:
            client.resume()
        call_s = time.perf_counter() - start
        reading.result()
    return {"calls s": call_s, "longest gap s": np.diff(times).max(), "added MiB": max(each() for each in added)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=5)
    folders = [Path(hf_hub_download(model, "model.safetensors")).parent for model in MODELS]
    figures = defaultdict(list)
    with LocalCluster(Settings(MODELS[0], port=0, grpc_port=0, device="cpu", allow_updates=True)) as cluster:
        client = Client(cluster.grpc_address)
        for _ in range(parser.parse_args().turns):
            for mode, folder in (("keep", folders[1]), ("", folders[0])):
                for name, value in one_update(client, folder, mode).items():
                    figures[f"{mode or 'no pause'}: {name}"].append(value)
    for name, values in figures.items():
        print(f"{name}: median {statistics.median(values):.3g}, worst {max(values):.3g}")


if __name__ == "__main__":
    main()
