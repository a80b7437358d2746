"""splitfill.trl under the real GRPOTrainer. The oracle is the trainer's own model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from datasets import Dataset
from safetensors.torch import load_file
from trl import GRPOConfig, GRPOTrainer

from splitfill import Client, InvalidRequestError, ScoreOptions, SplitfillError
from splitfill.trl import PushWeights, Rollouts
from splitfill.trl._tensors import check_whole, checkpoint_tensors
from tests.support import oracle
from tests.support.checkpoints import auto_class, write_checkpoint
from tests.support.clusters import Services, in_process

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
PLAIN = ["the lazy dog", "a quick brown fox jumps", "dog", "over the"]
CHATS = [[{"role": "user", "content": text}] for text in PLAIN]
TOKENS = oracle.random_prompt(24, 0)


@pytest.fixture(scope="module")
def server(tiny):
    with in_process(tiny("llama"), cp=2, allow_updates=True) as handle:
        yield handle


@torch.no_grad()
def own_scores(model, tokens, temperature=1.0):
    logits = model(torch.tensor([tokens[:-1]])).logits[0].float()
    return (logits / temperature).log_softmax(1)[range(len(logits)), tokens[1:]].numpy()


def assert_serves(client, model, version):
    served = client.score(TOKENS, ScoreOptions(start=1))
    np.testing.assert_allclose(served.logprobs, own_scores(model, TOKENS), atol=oracle.TOLERANCE, rtol=0)
    assert served.usage.weight_version == version


def make_trainer(model, client, folder, prompts=PLAIN, arguments=None, **settings):
    """Every rollout is checked against the trainer's model at that moment, and kept in `trainer.seen`."""

    def rollout(prompts, trainer):
        result = rollouts(prompts, trainer)
        for prompt, output, found in zip(*result.values(), strict=True):
            expected = own_scores(trainer.model, prompt + output, trainer.temperature)[len(prompt) - 1 :]
            np.testing.assert_allclose(found, expected, atol=oracle.TOLERANCE, rtol=0)
        trainer.seen.append(result)
        return result

    def reward(completion_ids, **_):
        return [float(np.mean(ids)) for ids in completion_ids]

    small = {"max_steps": 3, "per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 5}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    config = GRPOConfig(str(folder), learning_rate=1e-2, **small | quiet | settings)
    rollouts, data = Rollouts(client), Dataset.from_dict({"prompt": prompts})
    given = {"rollout_func": rollout, "callbacks": [PushWeights(client)]} | (arguments or {})
    trainer = GRPOTrainer(model, reward, config, data, data, **given)
    trainer.seen = []
    return trainer


def assert_learned(model, checkpoint):
    assert np.abs(own_scores(model, TOKENS) - own_scores(oracle.reference_model(checkpoint), TOKENS)).max() > 0.05


@pytest.mark.parametrize("prompts", [PLAIN, CHATS], ids=["plain", "chats"])
def test_rollouts_come_from_the_trainers_weights(server, tmp_path, prompts):
    trainer = make_trainer(server.model, server.client, tmp_path, prompts, temperature=0.7)
    trainer.train()
    assert len(trainer.seen) == 3
    assert_learned(trainer.model, server.model)
    assert_serves(server.client, trainer.model, "step-3")
    tokenizer = trainer.processing_class
    texts = (
        PLAIN if prompts is PLAIN else tokenizer.apply_chat_template(CHATS, add_generation_prompt=True, tokenize=False)
    )
    for result in trainer.seen:
        assert all(ids in tokenizer(texts)["input_ids"] for ids in result["prompt_ids"])
        assert len(set(map(tuple, result["completion_ids"]))) == 4


def test_weights_go_only_when_rollouts_follow(server, tmp_path, monkeypatch):
    versions, update = [], server.client.update_weights

    def noting(tensors, version):
        versions.append(version)
        return update(tensors, version)

    monkeypatch.setattr(server.client, "update_weights", noting)
    evaluation = {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 8}
    trainer = make_trainer(server.model, server.client, tmp_path, max_steps=5, num_iterations=3, **evaluation)
    trainer.train()
    assert versions == ["step-0", "step-3", "step-4", "step-5"]
    assert_serves(server.client, trainer.model, "step-5")


def test_a_resumed_run_draws_what_an_unbroken_one_does(server, tmp_path):
    whole = make_trainer(server.model, server.client, tmp_path, max_steps=2, save_strategy="steps", save_steps=1)
    whole.train()
    resumed = make_trainer(server.model, server.client, tmp_path, max_steps=2)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert resumed.seen == whole.seen[1:]


def test_an_adapter_is_trained(server, tmp_path):
    adapter = {"peft_config": peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear")}
    trainer = make_trainer(server.model, server.client, tmp_path, arguments=adapter, beta=0.01)
    trainer.train()
    assert_learned(trainer.model, server.model)
    assert_serves(server.client, trainer.model, "step-3")


@pytest.mark.slow
def test_two_processes(server, tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys\nfrom tests.splitfill.test_trl import train_as_a_rank\ntrain_as_a_rank(*sys.argv[1:])"
    )
    ranks = []
    with Services() as services:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(services.port()), "WORLD_SIZE": "2"}
        group |= {"LOCAL_WORLD_SIZE": "2", "PYTHONPATH": str(Path(__file__).parents[2])}
        for rank in "01":
            command = [sys.executable, tmp_path / "train.py", server.model, server.grpc_address, tmp_path]
            ranks.append(subprocess.Popen(command, env=os.environ | group | {"RANK": rank, "LOCAL_RANK": rank}))
            services.callback(ranks[-1].kill)
        assert [rank.wait() for rank in ranks] == [0, 0]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text())[0] for rank in "01")
    assert first["prompt_ids"] == second["prompt_ids"] and first["completion_ids"] != second["completion_ids"]


def train_as_a_rank(model, address, folder):
    """The two ranks share one prompt's group."""
    with Client(address) as client:
        trainer = make_trainer(model, client, folder, max_steps=2, num_generations=8)
        trainer.train()
        assert trainer.args.world_size == 2
        assert_serves(client, trainer.model, "step-2")
    Path(folder, f"{trainer.args.process_index}.json").write_text(json.dumps(trainer.seen))
    torch.distributed.destroy_process_group()


def test_the_trainers_settings_apply(server, tmp_path):
    def first_rollout(**settings):
        trainer = make_trainer(server.model, server.client, tmp_path, **settings)
        return trainer, Rollouts(server.client)(PLAIN[:1] * 130, trainer)

    for settings in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"generation_kwargs": {"do_sample": False}}):
        trainer, result = first_rollout(repetition_penalty=0.5, **settings)
        prompt = torch.tensor(result["prompt_ids"][:1])
        expected = trainer.model.generate(prompt, generation_config=trainer.generation_config)[0, prompt.shape[1] :]
        assert result["completion_ids"] == [expected.tolist()] * 130
        assert result["logprobs"] == [[0.0] * len(expected)] * 130
    limits = {"eos_token_id": list(range(200)), "min_new_tokens": 2, "suppress_tokens": list(range(200, 300))}
    for ids in first_rollout(generation_kwargs=limits)[1]["completion_ids"]:
        assert len(ids) > 2 and min(ids[:-1]) >= 300 and (ids[-1] < 200 or len(ids) == 5)


def test_what_cannot_be_honoured_is_refused(server, tmp_path):
    def refused(message, **settings):
        with pytest.raises(InvalidRequestError, match=message):
            make_trainer(server.model, server.client, tmp_path, **settings).train()

    refused("Add PushWeights", arguments={"callbacks": []})
    trainer = make_trainer(server.model, server.client, tmp_path)
    for name, message in [("tools", "tool call"), ("use_vllm", "use_vllm")]:
        setattr(trainer, name, True)
        with pytest.raises(InvalidRequestError, match=message):
            Rollouts(server.client)(PLAIN, trainer)
    refused("typical_p", generation_kwargs={"typical_p": 0.5})
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(InvalidRequestError, match="Learned prompts"):
        check_whole(peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(server.model), prompts))


def test_a_server_that_takes_no_updates_says_so(cluster, tmp_path):
    with pytest.raises(SplitfillError, match="--allow-updates"):
        make_trainer(cluster.model, cluster.client, tmp_path).train()


def test_rollouts_from_other_weights_are_an_error(server, tmp_path):
    trainer = make_trainer(server.model, server.client, tmp_path)
    Rollouts(server.client)(PLAIN, trainer)
    server.client.update_weights({"model.norm.weight": torch.ones_like(trainer.model.model.norm.weight)}, "another")
    with pytest.raises(SplitfillError, match="'another', not the trainer's 'step-0'"):
        Rollouts(server.client)(PLAIN, trainer)


@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe", "gpt-oss", "deepseek-v3", "gemma3-vision", "gpt2"])
def test_the_tensors_are_the_checkpoints(tiny, family):
    """Tied heads, fused experts, buffers and renamed parts."""
    model = auto_class(family).from_pretrained(tiny(family))
    found, saved = dict(checkpoint_tensors(model)), load_file(f"{tiny(family)}/model.safetensors")
    assert found.keys() == saved.keys()
    assert all(torch.equal(found[name], saved[name]) for name in saved)


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("llama", torch.bfloat16, {"target_modules": ["q_proj", "up_proj"]}),
        (
            "llama",
            torch.float32,
            {"use_dora": True, "modules_to_save": ["lm_head"], "trainable_token_indices": TOKENS[:1]},
        ),
        (
            "qwen3-moe",
            torch.float32,
            {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
    ],
    ids=["bfloat16", "dora", "experts"],
)
def test_adapters_are_merged_without_touching_the_model(tmp_path, family, dtype, settings):
    folder = write_checkpoint(tmp_path, family, dtype=dtype)
    model = peft.get_peft_model(auto_class(family).from_pretrained(folder), peft.LoraConfig(r=2, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * parameter.requires_grad * torch.randn_like(parameter))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with in_process(folder, decode=0, allow_updates=True) as server:
        PushWeights(server.client).push(model, 7)
        assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
        assert_learned(model.float(), folder)
        assert_serves(server.client, model, "step-7")


def test_a_sharded_model_is_refused(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"))
    model.lm_head.weight.ds_id = 0  # as ZeRO-3 marks what it has divided
    with pytest.raises(InvalidRequestError, match=r"lm_head\.weight is sharded"):
        check_whole(model)


def test_an_adapter_on_a_tied_head_is_refused(tiny):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3"))
    with pytest.raises(InvalidRequestError, match="one tensor"):
        check_whole(peft.get_peft_model(base, peft.LoraConfig(target_modules=["lm_head"])))
