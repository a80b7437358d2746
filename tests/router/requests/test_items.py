import numpy as np
import pytest

from tests.support import oracle
from tests.support.replies import assert_alike, true_logprobs


@pytest.mark.parametrize(("context", "item"), [("the quick", " brown fox"), ("the dog", "\nhello"), ("", "the dog")])
def test_a_text_item_is_scored_as_in_the_joined_text(bos_cluster, context, item):
    """This tokenizer puts a space before a text's first word, and an item is none unless the context is empty."""
    client, whole = bos_cluster.client, bos_cluster.client.score(context + item)
    start = len(client.score(context))
    (result,) = client.score_continuations(context, [item])
    assert result.token_ids.tolist() == whole.token_ids[start:].tolist()
    np.testing.assert_allclose(result.logprobs, whole.logprobs[start:], atol=oracle.TOLERANCE, rtol=0)
    (labels,) = client.score_labels(context, [item], [7, 9])
    assert_alike(labels.logprobs.tolist(), true_logprobs(bos_cluster.model, whole.token_ids)[-1, [7, 9]].tolist())
