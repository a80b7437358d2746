"""vLLM's POST /tokenize and /detokenize."""

from router import work
from router.api.http.bodies import Body, Ids
from router.api.http.chat import Conversation
from router.api.http.encoding import Array, Text
from router.requests.limits import within
from router.requests.model import ServedModel
from router.requests.prompts import checked_ids
from router.text.vocabulary import Vocabulary
from splitfill.errors import InvalidRequestError

# Characters or tokens. It is far above any context, since clients tokenize a text to learn how to cut it.
MAX_TOKENIZED = 1 << 22
_RUN_TOKENS = 4096


class TokenizeRequest(Conversation):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Ids


def tokenize(body: TokenizeRequest, model: ServedModel) -> object:
    vocabulary = _vocabulary(body.model, model)
    if (body.prompt is None) == (not body.messages):
        raise InvalidRequestError("Give either prompt or messages.")
    if body.tools and not body.messages:
        raise InvalidRequestError("Only a chat template can declare tools. Give messages, or drop the tools.")
    text = body.text(model, _check_length) if body.prompt is None else body.prompt
    _check_length(text)
    add_special_tokens = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    ids, _ = vocabulary.encode(text, add_special_tokens, with_cuts=False)
    runs = [ids[start : start + _RUN_TOKENS] for start in range(0, len(ids), _RUN_TOKENS)]
    names = Array(vocabulary.names(run.tolist()) for run in runs) if body.return_token_strs else None
    tokens = Array(run.tolist() for run in runs)
    return {"count": len(ids), "max_model_len": model.max_model_len, "tokens": tokens, "token_strs": names}


def detokenize(body: DetokenizeRequest, model: ServedModel) -> object:
    vocabulary = _vocabulary(body.model, model)
    within("The number of tokens", len(body.tokens), 0, MAX_TOKENIZED)
    work.spend(4 * len(body.tokens))
    return {"prompt": Text(map("".join, vocabulary.decode(checked_ids("tokens", body.tokens, model))))}


def _check_length(text: str) -> None:
    within("The number of characters to tokenize", len(text), 0, MAX_TOKENIZED)


def _vocabulary(asked: str | None, model: ServedModel) -> Vocabulary:
    model.adapter(asked)  # an adapter has its model's tokenizer
    if model.vocabulary is None:
        raise InvalidRequestError(f"{model.name} has no tokenizer.json. Add one to its folder.")
    return model.vocabulary
