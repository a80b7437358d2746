"""A trainer's side of a broadcast, in a process of its own: rank 0 of a second group that torch itself makes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta

import httpx
import safetensors.torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

_groups = {}


def trainer_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _beside(url, path, body, act):
    """The call stays open while the trainer does its part."""
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(httpx.post, url + path, json=body, timeout=200, trust_env=False)
        act()
        return reply.result().status_code, reply.result().json()


def join(url, port, name):
    def meet():
        store, _, _ = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, 2, timeout=timedelta(seconds=100)))
        store = dist.PrefixStore(name, store)
        _groups[name], _ = _new_process_group_helper(2, 0, [], "gloo", store, name, timeout=timedelta(seconds=100))
        _world.pg_group_ranks[_groups[name]] = {0: 0, 1: 1}

    body = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
    return _beside(url, "/init_weights_update_group", body | {"group_name": name, "backend": "gloo"}, meet)


def broadcast(url, name, folder, version, buckets=slice(None), renamed=None, dies=False):
    """The folder's tensors, eight to a bucket. Gives each bucket's reply."""
    tensors = list(safetensors.torch.load_file(f"{folder}/model.safetensors").items())
    replies = []
    for first in range(0, len(tensors), 8)[buckets]:
        bucket = dict(tensors[first : first + 8])
        body = {
            "names": [(renamed or {}).get(each, each) for each in bucket],
            "dtypes": [str(each.dtype).replace("torch.", "") for each in bucket.values()],
            "shapes": [list(each.shape) for each in bucket.values()],
        }

        def send(bucket=bucket):
            for tensor in list(bucket.values())[: 2 if dies else None]:
                dist.broadcast(tensor, 0, group=_groups[name])
            if dies:
                dist.destroy_process_group(_groups.pop(name))

        body |= {"group_name": name, "weight_version": version, "flush_cache": False}
        replies.append(_beside(url, "/update_weights_from_distributed", body, send))
    return replies
