"""A running engine takes any family's weights, in any type, and then equals one that started on them."""

import asyncio

import pytest
import safetensors.torch
import torch

from common.engine.loading.live import LiveEngine
from common.group.thread import ModelThread
from common.group.updates import RankUpdates
from common.net.bundles import Item
from common.protocol.ledger import WEIGHTS, Entry
from common.protocol.wire import write_entry
from router.updates.folders import _bundle
from splitfill._internal.cluster_pb2 import Chore
from splitfill.errors import StartupError
from tests.support import oracle
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import decode_parts, logits_of, prefill_parts
from tests.support.quantised import write_quantised

TOKENS = oracle.random_prompt(20, 0)


def bundle_of(tensors, folder):
    safetensors.torch.save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "update")
    return _bundle([folder / "update"])


def saved(folder):
    return safetensors.torch.load_file(f"{folder}/model.safetensors")


@torch.inference_mode()
def update(engine, bundle):
    live = LiveEngine(engine)
    missing = live.check(bundle).missing
    live.load(bundle)
    return missing


def assert_same(engine, folder, **flags):
    assert torch.equal(logits_of(engine, TOKENS), logits_of(prefill_parts(folder, **flags).engine, TOKENS))


@pytest.mark.parametrize(
    ("family", "flags"),
    [(family, {}) for family in ("qwen3", "qwen3-next", "gemma3-vision", "gpt-oss", "deepseek", "gpt2")]
    + [(family, {"model_impl": "transformers"}) for family in ("qwen3", "qwen3-moe")],
)
def test_a_trainers_float32_parameters_replace_bfloat16_ones_unrounded(tiny, tmp_path, family, flags):
    """By their names in transformers' memory, where experts are stacked and a tied head is absent."""
    engine = prefill_parts(write_checkpoint(tmp_path / "old", family, 1, torch.bfloat16), **flags).engine
    model = oracle.reference_model(tiny(family))
    tensors = {name: each for name, each in model.state_dict().items() if name != "lm_head.weight"}
    assert not update(engine, bundle_of(tensors | dict(model.named_parameters()), tmp_path))
    assert_same(engine, tiny(family), **flags)


@pytest.mark.parametrize("name", ["self_attn.k_proj.weight", "mlp.experts.1.up_proj.weight"])
def test_part_of_a_fused_matrix_widens_all_of_it(tmp_path, name):
    folder, name = (
        write_checkpoint(tmp_path, "qwen3-moe", 1, torch.bfloat16, mlp_only_layers=[]),
        f"model.layers.0.{name}",
    )
    engine, tensors = prefill_parts(folder).engine, saved(folder)
    tensors[name] = 0.1 * torch.randn(tensors[name].shape, generator=torch.Generator().manual_seed(0))
    assert update(engine, bundle_of({name: tensors[name]}, tmp_path))
    safetensors.torch.save_file(tensors, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    assert_same(engine, folder)


def test_replayed_steps_follow_matrices_that_moved(tiny, tmp_path):
    engine = decode_parts(write_checkpoint(tmp_path / "old", "llama", 1, torch.bfloat16)).engine
    update(engine, bundle_of(saved(tiny("llama")), tmp_path))
    assert_same(engine, tiny("llama"))


@pytest.mark.parametrize(("family", "format"), [("deepseek", "fp8"), ("llama", "ct int4"), ("gpt-oss", "mxfp4")])
def test_a_quantised_model_takes_its_own_format_alone(twins, tmp_path, family, format):
    quantised, dequantised = twins(family, format)
    (tmp_path / "other").mkdir()
    other = write_quantised(write_checkpoint(tmp_path / "plain", family, 1), tmp_path / "other", format).quantised
    engine = prefill_parts(other).engine
    with pytest.raises(StartupError, match="Send it in the format of the checkpoint"):
        update(engine, bundle_of(saved(dequantised), tmp_path))
    assert_same(engine, other)
    assert not update(engine, bundle_of(saved(quantised), tmp_path))
    assert_same(engine, quantised)


def test_scales_that_are_not_finite_are_found_before_anything_is_written(twins, tmp_path):
    folder = twins("llama", "fp8").quantised
    engine, tensors = prefill_parts(folder).engine, saved(folder)
    tensors["model.embed_tokens.weight"] += 1
    tensors["model.layers.1.mlp.up_proj.weight_scale_inv"][-1] = torch.inf
    with pytest.raises(StartupError, match="not finite"):
        update(engine, bundle_of(tensors, tmp_path))
    assert_same(engine, folder)


def test_half_of_a_quantised_matrix_waits_for_the_other(twins):
    folder, name = twins("llama", "fp8").quantised, "model.layers.1.mlp.up_proj.weight"
    live, tensors = LiveEngine(prefill_parts(folder).engine), saved(folder)
    codes, scales = (Item(key, str(tensors[key].dtype)[6:], tensors[key].shape) for key in (name, f"{name}_scale_inv"))
    assert (live.survey([codes]).filled, live.survey([codes]).unpaired) == ([], [name])
    assert live.survey([codes, scales]).filled == ["layers.1.mlp.up_proj.weight"]


def test_a_tied_head_cannot_leave_its_embedding(tiny, tmp_path):
    engine, embedding = prefill_parts(tiny("qwen3")).engine, saved(tiny("qwen3"))["model.embed_tokens.weight"]
    with pytest.raises(StartupError, match="different values for the two"):
        update(engine, bundle_of({"model.embed_tokens.weight": embedding, "lm_head.weight": embedding + 1}, tmp_path))


@pytest.mark.parametrize("later", ["model.embed_tokens.weight", None], ids=["other tensors", "a rename"])
def test_a_rank_ends_rather_than_keep_tensors_of_an_update_that_lost_a_race(tiny, tmp_path, later):
    """Two routers each built on the checkpoint. A rank that has only the later entry would serve other weights."""
    rank, tensors = RankUpdates(ModelThread(), LiveEngine(prefill_parts(tiny("llama")).engine)), saved(tiny("llama"))

    async def apply(stamp, name):
        entry = Entry(WEIGHTS, stamp, version=str(stamp))
        if name:
            rank.bundles.offer(bundle := bundle_of({name: tensors[name] + 1}, tmp_path))
            entry = entry._replace(value=bundle.digest)
            await rank.run(Chore(kind=Chore.FETCH, entry=write_entry(entry)))
        await rank.run(Chore(kind=Chore.APPLY, entry=write_entry(entry)))

    asyncio.run(apply(1, "model.norm.weight"))
    with pytest.raises(RuntimeError, match="Two routers"):
        asyncio.run(apply(2, later))
