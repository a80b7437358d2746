"""Scores as integers, so that `==` compares their bits: NaN equals NaN, and 0.0 differs from -0.0."""

import numpy as np


def bits_of(scores):
    columns = {name: column for name, column in vars(scores).items() if isinstance(column, np.ndarray)}
    assert len(columns["logprobs"]) and np.isfinite(columns["logprobs"][1:]).all()
    return {name: np.ascontiguousarray(column).view(np.int32).tolist() for name, column in columns.items()}


def generation_bits(generation):
    every = [generation.prompt_scores, *(choice.scores for choice in generation.choices)]
    return [bits_of(scores) for scores in every if scores is not None and len(scores)]
