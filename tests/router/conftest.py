import openai
import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import BOS, sentencepiece_tokenizer, write_checkpoint, write_tokenizer
from tests.support.clusters import in_process


@pytest.fixture(scope="session")
def bos_cluster(tmp_path_factory):
    """Its tokenizer is of the SentencePiece kind, and adds BOS."""
    model = write_checkpoint(tmp_path_factory.mktemp("bos"), "llama", bos_token_id=BOS)
    # It writes no broken UTF-8, where tokenizers replaces a whole run of fallback bytes, and we only the broken ones.
    weights = load_file(f"{model}/model.safetensors")
    weights["lm_head.weight"][2 + 0x80 : 2 + 0x100] = 0
    save_file(weights, f"{model}/model.safetensors", {"format": "pt"})
    write_tokenizer(model, sentencepiece_tokenizer(), bos_token="<bos>")
    with in_process(model) as handle:
        yield handle


@pytest.fixture(params=["cluster", "bos_cluster"])
def any_cluster(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def openai_client(cluster):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key="unused", max_retries=0, http_client=http) as client:
        yield client
