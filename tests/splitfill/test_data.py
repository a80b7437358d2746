import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from splitfill import InvalidRequestError
from splitfill.data import Scorer
from tests.support.oracle import random_prompt
from tests.support.replies import assert_alike, true_scores


@pytest.mark.parametrize("kind", [pa.table, pd.DataFrame, lambda batch: {k: np.array(v) for k, v in batch.items()}])
def test_each_kind_of_batch_gets_a_column(cluster, kind):
    batch = {"id": ["007", "008"], "input_ids": [random_prompt(9, seed) for seed in range(2)]}
    with Scorer(cluster.grpc_address, per_token=True) as scorer:
        table = scorer(kind(batch))
    assert table.drop_columns("splitfill").to_pydict() == batch
    expected = [true_scores(cluster.model, ids) for ids in batch["input_ids"]]
    assert_alike([result["logprobs"] for result in table["splitfill"].to_pylist()], expected)


def test_results_keep_their_order_and_type_whatever_the_rows(cluster):
    texts = [None if at == 5 else str(at) for at in range(300)]
    with Scorer(cluster.grpc_address, bos=True, concurrency=64) as scorer:
        table = scorer(batch := pa.table({"text": texts}))
        assert scorer(batch[:0]).schema == scorer(batch[5:6]).schema == table.schema
        for wrong, cause in ((table, "output_field"), (batch.rename_columns(["body"]), "input_field")):
            with pytest.raises(InvalidRequestError, match=cause):
                scorer(wrong)
    results = table["splitfill"].to_pylist()
    assert "null" in results.pop(5)["error"]
    expected = cluster.client.score_documents(list(filter(None, texts)), bos=True)
    assert [result["total_logprob"] for result in results] == [each.total_logprob for each in expected]


def test_bad_options_are_raised_and_are_not_each_rows_error(cluster):
    with Scorer(cluster.grpc_address, window=4, stride=5) as scorer, pytest.raises(InvalidRequestError, match="stride"):
        scorer({"text": ["a b"]})
