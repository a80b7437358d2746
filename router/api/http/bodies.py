"""Checks a JSON body against a schema."""

import mmap
import re
from array import array
from typing import Annotated, Any, TypeVar, cast

from pydantic import AfterValidator, BaseModel, Field, StrictInt, ValidationError, WrapValidator, model_validator

from router import work
from router.requests.limits import MAX_PROMPTS
from router.text.json_pieces import load
from splitfill.errors import InvalidRequestError

_MODEL_BYTES = 2048
_NAME_OF_FORM = re.compile(r"^(str|int|bool)$|[A-Z\[-]")

# Fields that we do not implement are refused, except where their value changes nothing: these at any value,
_IRRELEVANT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("session_id", "spaces_between_special_tokens", "stream_interval", "skip_reading_prefix_cache", "skip_clone"),
    *("flat_logprobs", "output_kind", "output_text_buffer_length", "log_metrics", "no_logs"),
    *("prompt_cache_retention", "prompt_cache_options", "routing_key"),
    *("truncation_side", "conversation_id", "custom_labels", "external_trace_header", "received_time", "kv_hints"),
    # Chat has these, and no other route parses its output.
    *("parallel_tool_calls", "include_reasoning", "separate_reasoning", "stream_reasoning"),
    # Of features that are refused.
    *("return_mm_kwargs", "mm_payload", "use_audio_in_video", "ebnf_full_assistant"),
    *("return_flat_raw_top_logprobs_b64", "return_flat_raw_sampling_mask_b64", "routed_experts_prompt_start"),
}
# these when they are false, zero or empty,
_OFF = {
    *("suffix", "echo", "tools", "use_beam_search", "priority", "bad_words", "extra_args", "vllm_xargs"),
    *("watermarking", "return_token_offsets", "return_prompt_text", "custom_params", "disable_additional_properties"),
    *("routed_experts_start_len", "return_routed_experts", "return_hidden_states"),
    *("return_sampling_mask", "return_pooled_hidden_states", "return_entropy", "return_bytes", "image_data"),
    *("background", "require_reasoning", "include_obfuscation", "early_stopping", "functions", "documents"),
    *("mm_processor_kwargs", "media_io_kwargs", "kv_transfer_params", "ec_transfer_params", "structured_outputs"),
    *("return_prompt_token_ids", "return_indexer_topk", "return_cached_tokens_details", "return_spec_tokens_details"),
    *("return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs", "return_flat_raw_sampling_mask"),
    *("return_meta_info", "return_input_ids_in_sglext", "return_output_ids_in_sglext", "include_internal_content"),
    *("json_schema", "regex", "ebnf", "structural_tag", "choice", "stop_regex", "no_stop_trim", "extra_key"),
    *("use_remaining_context", "lora_path", "session_params", "custom_logit_processor", "content_parts"),
    *("video_data", "audio_data", "images_config", "video_config", "reasoning_parser_kwargs"),
}
# and these at these values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "length_penalty": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "output_mode": ("tokens",),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "beam_width": (1,),
}


def _give_way(value: Any) -> Any:
    """Only while pydantic calls Python can another thread have the GIL."""
    work.check()
    return value


def _unless_packed(value: Any, validate: Any) -> Any:
    return _give_way(value) if isinstance(value, array) else validate(value)


Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Item = TypeVar("Item")
# It stops at the first bad item: an error for each would take more memory than the list.
Many = Annotated[list[Item], Field(fail_fast=True)]
Each = Annotated[Item, AfterValidator(_give_way)]
PerPrompt = Annotated[list[Item], Field(fail_fast=True, max_length=MAX_PROMPTS)]
# In a long body it is an array, not a list.
Ids = Annotated[Many[StrictInt], WrapValidator(_unless_packed)]
Biases = Annotated[dict[Int64, Each[float]], Field(fail_fast=True)]


class Body(BaseModel):
    """A field's description completes the sentence "It must be ...", for errors as well as the OpenAPI page."""

    @classmethod
    def form_of(cls, content: dict[str, Any]) -> type["Body"]:
        """The schema of this body, on a route where dialects differ."""
        return cls

    @model_validator(mode="before")
    @classmethod
    def _without_nulls_or_unknown_fields(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        known, given = {field.alias or name for name, field in cls.model_fields.items()}, {}
        for name, value in content.items():
            # Clients send null for "use the default", but to these two it means "as many as fit".
            if name in known and (value is not None or name in ("max_tokens", "max_new_tokens")):
                given[name] = value
            elif (
                name not in _IRRELEVANT and value not in (None, *_NEUTRAL.get(name, ())) and (value or name not in _OFF)
            ):
                raise InvalidRequestError(
                    f"The field {name[:100]!r} is not supported here. Leave it out; /docs lists each route's fields."
                )
        work.spend(_MODEL_BYTES)
        return given


Schema = TypeVar("Schema", bound=Body)


def parse(data: bytes | mmap.mmap, size: int, schema: type[Schema], query: dict[str, str] | None = None) -> Schema:
    content = load(data, size)
    if not isinstance(content, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    schema = cast(type[Schema], schema.form_of(content))
    try:
        return schema.model_validate(content | query if query else content)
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
