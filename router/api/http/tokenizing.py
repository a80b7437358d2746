"""vLLM's POST /tokenize and /detokenize."""

from router.api.http.bodies import Body, Ids
from router.api.http.chat import Conversation
from router.api.http.dialect import check_model
from router.requests.validation import ServedModel, checked_ids, within
from router.text.vocabulary import Vocabulary
from splitfill.errors import InvalidRequestError

# Characters or tokens. It is far above any context, since clients tokenize a text to learn how to cut it.
MAX_TOKENIZED = 1 << 22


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
    text = body.text(model) if body.prompt is None else body.prompt
    within("The number of characters to tokenize", len(text), 0, MAX_TOKENIZED)
    add_special_tokens = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    ids, _ = vocabulary.encode(text, add_special_tokens)
    names = vocabulary.names(ids) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": model.max_model_len, "tokens": ids, "token_strs": names}


def detokenize(body: DetokenizeRequest, model: ServedModel) -> object:
    vocabulary = _vocabulary(body.model, model)
    within("The number of tokens", len(body.tokens), 0, MAX_TOKENIZED)
    checked_ids("tokens", body.tokens, model)
    return {"prompt": "".join(vocabulary.prompt_texts(body.tokens)) if body.tokens else ""}


def _vocabulary(asked: str | None, model: ServedModel) -> Vocabulary:
    check_model(asked, model)
    if model.vocabulary is None:
        raise InvalidRequestError(f"{model.name} has no tokenizer.json. Add one to its folder.")
    return model.vocabulary
