"""Reads a JSON body within its limits, and checks it against a schema."""

import re
from typing import Annotated, Any, TypeVar

import numpy as np
import orjson
from fastapi import Request
from pydantic import BaseModel, Field, StrictInt, ValidationError, model_validator
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from router.requests.validation import MAX_BODY_BYTES, MAX_TOKENS, within
from splitfill.errors import InvalidRequestError

MAX_NESTING = 64
# Parsed, a string, array or object takes up to thirty times the bytes that it came in.
MAX_CONTAINERS = 1 << 20
MAX_VALUES = MAX_TOKENS + MAX_CONTAINERS
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_NAME_OF_FORM = re.compile(r"^(str|int|bool)$|[A-Z\[-]")

# Fields that we do not implement are refused, except where their value changes nothing: these at any value,
_IRRELEVANT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"),
    *("session_id", "spaces_between_special_tokens", "stream_interval", "skip_reading_prefix_cache", "skip_clone"),
    *("flat_logprobs", "output_kind", "output_text_buffer_length", "log_metrics", "no_logs", "include_reasoning"),
    *("truncation_side", "return_mm_kwargs"),  # of truncation and images, which are refused
}
# these when they are false, zero or empty,
_OFF = {
    *("suffix", "echo", "tools", "use_beam_search", "priority", "bad_words", "extra_args", "vllm_xargs"),
    *("watermarking", "return_weight_versions", "return_token_offsets", "return_prompt_text", "custom_params"),
    *("routed_experts_prompt_start", "routed_experts_start_len", "return_routed_experts", "return_hidden_states"),
    *("return_sampling_mask", "return_pooled_hidden_states", "return_entropy", "return_bytes", "image_data"),
    *("background", "require_reasoning", "include_obfuscation", "early_stopping", "functions", "documents"),
    *("mm_processor_kwargs", "media_io_kwargs", "kv_transfer_params", "ec_transfer_params", "structured_outputs"),
}
# and these at these values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "length_penalty": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "output_mode": ("tokens",),
}

Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Item = TypeVar("Item")
# It stops at the first bad item: an error for each would take more memory than the list.
Many = Annotated[list[Item], Field(fail_fast=True)]
Ids = Many[StrictInt]


class Body(BaseModel):
    """A field's description completes the sentence "It must be ...", for errors as well as the OpenAPI page."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls_or_unknown_fields(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        # Clients send null for "use the default", but to these two it means "as many as fit".
        given = {k: v for k, v in content.items() if v is not None or k in ("max_tokens", "max_new_tokens")}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name in sorted(given.keys() - known - _IRRELEVANT):
            if given[name] not in (None, *_NEUTRAL.get(name, ())) and (given[name] or name not in _OFF):
                raise InvalidRequestError(
                    f"The field {name[:100]!r} is not supported here. Leave it out; /docs lists each route's fields."
                )
        return {name: given[name] for name in given.keys() & known}


Schema = TypeVar("Schema", bound=Body)


async def receive(request: Request) -> bytearray:
    too_large = HTTPException(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Split it into several requests.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise InvalidRequestError("The body was cut short.") from None
    return data


def parse(data: bytearray, schema: type[Schema]) -> Schema:
    _check_structure(data)
    try:
        content = orjson.loads(data.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(content, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    try:
        return schema.model_validate(content)
    except ValidationError as errors:
        raise _explained(errors, schema) from None


def _explained(errors: ValidationError, schema: type[Body]) -> InvalidRequestError:
    """A field that has several forms fails once for each. The form that got furthest is the one that was meant."""
    faults = errors.errors(include_input=False)
    field = str(faults[0]["loc"][0]) if faults[0]["loc"] else ""
    fault = max((each for each in faults if each["loc"][:1] == faults[0]["loc"][:1]), key=lambda each: len(each["loc"]))
    if isinstance(ours := fault.get("ctx", {}).get("error"), InvalidRequestError):
        return ours
    if expected := schema.model_fields[field].description:
        return InvalidRequestError(f"{field} must be {expected}.")
    place = ".".join(str(step) for step in fault["loc"] if not _NAME_OF_FORM.search(str(step)))
    return InvalidRequestError(f"{place[:200]}: {fault['msg']}.")


def _check_structure(data: bytearray) -> None:
    """Measures the body without parsing it."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    skeleton = data.translate(None, _ALL_BUT_STRUCTURE)
    if len(skeleton) <= MAX_NESTING:
        return
    within("The number of strings in the body", skeleton.count(b'"') // 2, 0, MAX_CONTAINERS)
    outside_strings = b"".join(skeleton.split(b'"')[::2])
    within("The number of values in the body", outside_strings.count(b","), 0, MAX_VALUES)
    brackets = np.frombuffer(outside_strings.translate(None, b","), np.uint8)
    within("The number of arrays and objects in the body", len(brackets) // 2, 0, MAX_CONTAINERS)
    depths = np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1).cumsum()
    within("The nesting of the body", depths.max(initial=0), 0, MAX_NESTING)
