"""What trainers really save and send, and what a long run of it leaves behind."""

import gc
import json
import shutil

import psutil
import pytest
import safetensors.torch
import torch

from common.engine.loading.live import LiveEngine
from splitfill import InvalidRequestError
from tests.support import oracle, trainer
from tests.support.adapters import write_adapter
from tests.support.checkpoints import edited
from tests.support.clusters import Services, held_bundles, in_process, wait_until

PROMPT = oracle.random_prompt(20, 5)


@pytest.fixture(scope="module")
def live(trained):
    with in_process(trained(1), allow_updates=True, decode=0, served_model_name=f"{trained(1)}-base") as cluster:
        yield cluster


def tensors_of(folder):
    return safetensors.torch.load_file(f"{folder}/model.safetensors")


def assert_serves(live, folder, **named):
    expected = oracle.logits(folder, PROMPT).log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert live.client.score(PROMPT, **named).logprobs[1:] == pytest.approx(expected.numpy(), abs=1e-3)


@pytest.mark.parametrize(
    "rename",
    [
        "module.{}".format,
        "_orig_mod.module.{}".format,
        lambda name: f"_fsdp_wrapped_module.{name}".replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
    ids=["DDP", "compiled DDP", "FSDP with activation checkpoints"],
)
def test_names_from_a_wrapped_model(live, trained, rename):
    live.client.update_weights(trained(1))
    live.client.update_weights({rename(name): tensor for name, tensor in tensors_of(trained(2)).items()})
    assert_serves(live, trained(2))


def test_shards_without_a_config(live, trained, tmp_path):
    oracle.reference_model(trained(3)).save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "config.json").unlink()
    live.http.post("/update_weights", json={"weight_dir": str(tmp_path), "weight_version": 3}).raise_for_status()
    assert_serves(live, trained(3))


def test_a_config_from_transformers_4(live, trained, tmp_path):
    def older(config):
        rope = config.pop("rope_parameters")
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        return config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling if len(scaling) > 1 else None}

    changes = {"transformers_version": "4.46.0", "torch_dtype": "bfloat16", "use_cache": False, "pad_token_id": 1}
    live.client.update_weights(edited(trained(2), tmp_path, edit=older, **changes))
    assert_serves(live, trained(2))


@pytest.mark.parametrize("shards", [["a.safetensors"], {"a": 1}, {"a": "x" * 300}], ids=["list", "number", "long"])
def test_an_index_that_names_no_files(live, tmp_path, shards):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    reply = live.http.post("/update_weights", json={"weight_dir": str(tmp_path)})
    assert reply.status_code == 400 and str(tmp_path) in reply.json()["message"]


def test_prime_rl_loads_its_adapter_under_the_models_path(live, trained, tmp_path):
    live.client.update_weights(name := trained(1))
    assert live.http.get("/v1/models").json()["data"][0]["root"] == name
    body = {"lora_name": name, "lora_path": write_adapter(tmp_path / "step", name)}
    live.http.post("/load_lora_adapter", json=body, params={"weight_version": 7}).raise_for_status()
    assert_serves(live, body["lora_path"], model=name)
    assert live.client.score(PROMPT, model=name).usage.weight_version.startswith("7+")
    live.client.unload_adapter(name)


def test_a_check_that_breaks_is_a_refusal(live, trained, monkeypatch):
    monkeypatch.setattr(LiveEngine, "check", lambda *_: [][0])
    monkeypatch.setattr("router.updates.chores.WORKER_WAIT_S", 1)
    with pytest.raises(InvalidRequestError, match="IndexError"):
        live.client.update_weights(trained(2))


def test_no_copy_waits_for_the_garbage_collector(live, trained, tmp_path):
    """Each is as large as the model, and a trainer may repeat a bad call many times."""
    tensors, bad = tensors_of(trained(2)), shutil.copytree(trained(2), tmp_path / "bad")
    wrong = tensors | {"model.norm.weight": torch.ones(3)}
    safetensors.torch.save_file(wrong, bad / "model.safetensors")
    live.client.update_weights(trained(1))
    gc.collect()
    gc.disable()
    try:
        before = held_bundles(psutil.Process())
        for step in range(3):
            live.client.update_weights(tensors | {"model.norm.weight": torch.full([64], step / 2)})
            live.client.update_weights({"model.norm.weight": torch.ones(64)})
            for source in (wrong, bad):
                with pytest.raises(InvalidRequestError):
                    live.client.update_weights(source)
            assert live.http.post("/update_weights", json={"weight_dir": str(bad)}).status_code == 400
        wait_until(lambda: len(held_bundles(psutil.Process()) - before) == 1, 10)
    finally:
        gc.enable()


def test_a_tied_head_may_come_alone_after_the_model_is_whole(trained, tmp_path):
    with in_process(trained(1, "qwen3"), allow_updates=True, decode=0) as cluster, trainer.trainer_process() as process:
        with Services() as services:
            process.submit(trainer.join, cluster.http_url, services.port(), "group").result()
        for folder in (trained(2, "qwen3"), trained(3, "qwen3")):
            head = {"lm_head.weight": tensors_of(folder)["model.embed_tokens.weight"]}
            safetensors.torch.save_file(head, tmp_path / "model.safetensors")
            for part in (folder, tmp_path):
                replies = process.submit(trainer.broadcast, cluster.http_url, "group", part, "").result()
                assert {status for status, _ in replies} == {200}
            assert_serves(cluster, folder)
        cluster.http.post("/continue_generation").raise_for_status()


def test_an_adapter_that_is_not_there_yet_gets_the_status_that_is_retried(live, tmp_path):
    reply = live.http.post("/load_lora_adapter", json={"lora_name": "a", "lora_path": str(tmp_path / "later")})
    assert reply.status_code == 404 and "is not a folder" in reply.json()["message"]
