import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from splitfill import StartupError
from tests.support import oracle
from tests.support.engines import logits_of, prefill_parts

PROMPT = oracle.random_prompt(20, 0)


def pickled(source, folder, change=dict, **options):
    """The checkpoint as transformers saved it before safetensors."""
    model = shutil.copytree(source, folder / "model")

    def renamed(name):
        return name.replace("model", "pytorch_model", 1).replace(".safetensors", ".bin")

    for path in list(model.glob("model*")):
        if path.suffix == ".json":
            shards = {name: renamed(file) for name, file in json.loads(path.read_text())["weight_map"].items()}
            (model / renamed(path.name)).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
        else:
            torch.save(change(load_file(path)), model / renamed(path.name), **options)
        path.unlink()
    return str(model)


def as_a_state_dict(saved):
    """The tied head shares the embedding's storage, buffers are there, and a matrix may be a view."""
    views = {name: torch.nn.Parameter(tensor.t().contiguous().t()) for name, tensor in saved.items()}
    mask = torch.ones(1, 1, 8, 8, dtype=torch.uint8)
    return views | {"lm_head.weight": views["transformer.wte.weight"], "transformer.h.0.attn.bias": mask}


@pytest.mark.parametrize(
    ("family", "how"),
    [("qwen2", {}), ("llama", {"_use_new_zipfile_serialization": False}), ("gpt2", {"change": as_a_state_dict})],
    ids=["shards", "before torch 1.6", "a state dict"],
)
def test_scores_are_those_of_transformers(tiny, tmp_path, family, how):
    model = pickled(tiny(family), tmp_path, **how)
    ours = logits_of(prefill_parts(model).engine, PROMPT)
    torch.testing.assert_close(ours, oracle.logits(model, PROMPT), atol=oracle.TOLERANCE, rtol=0)


def test_safetensors_come_first(tiny, tmp_path):
    model = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    (model / "pytorch_model.bin").write_text("left over")
    assert torch.equal(*(logits_of(prefill_parts(each).engine, PROMPT) for each in (model, tiny("qwen2"))))


def test_a_pickles_code_is_not_run(tiny, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    model = pickled(tiny("llama"), tmp_path, lambda saved: saved | {"extra": Touches()})
    with pytest.raises(StartupError, match="holds more than tensors"):
        prefill_parts(model)
    assert not (tmp_path / "ran").exists()


def test_a_file_that_is_cut_short_is_named(tiny, tmp_path):
    file = Path(pickled(tiny("llama"), tmp_path), "pytorch_model.bin")
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(StartupError, match=r"pytorch_model\.bin is damaged"):
        prefill_parts(file.parent)
