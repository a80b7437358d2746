"""What `splitfill verify` compares a quantised checkpoint with."""

import pytest

from common import reference
from splitfill import Settings
from tests.support import oracle


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("llama", f"ct {format}") for format in ("fp8, tensor", "fp8, channel", "fp8, block", "int4")),
        ("deepseek", "fp8"),  # it has blocks that are cut short
        ("qwen3.5-moe", "fp8, 128"),
        ("gemma4-moe", "fp8"),
        ("qwen3-moe", "fp8, ue8m0"),
        ("kimi", "ct int4, channel"),
        ("gpt-oss", "mxfp4"),
    ],
)
def test_a_quantised_checkpoint_scores_as_its_twin(twins, family, format):
    prompt = oracle.random_prompt(20, 0)
    quantised, dequantised = (
        reference._scored(Settings(model, device="cpu"), prompt) for model in twins(family, format)
    )
    assert quantised == dequantised
