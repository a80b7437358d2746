import numpy as np


def bits_of(scores):
    """Every column as integers, so that NaN equals NaN and 0.0 differs from -0.0."""
    columns = {name: column for name, column in vars(scores).items() if isinstance(column, np.ndarray)}
    assert len(columns["logprobs"]) > 1 and np.isfinite(columns["logprobs"][1:]).all()
    return {name: np.ascontiguousarray(column).view(np.int32).tolist() for name, column in columns.items()}
