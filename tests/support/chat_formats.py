"""Each format of replies, with a chat template as its publisher wrote it and a small tokenizer that has its markers."""

import importlib.util
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Literal, NamedTuple

import tokenizers
from pydantic import BaseModel, Field

from router.requests.model import ServedModel
from router.text.chat_template import ChatTemplate
from router.text.replies.format import ReplyFormat
from router.text.vocabulary import Vocabulary
from tests.support.checkpoints import VOCAB_SIZE, byte_level_tokenizer


class Family(NamedTuple):
    template: str
    stop: str
    markers: str


_THINK, _TAGS = "<think> </think>", "<think> </think> <tool_call> </tool_call>"
_DEEPSEEK_END = "<｜end▁of▁sentence｜>"
_DEEPSEEK = (
    f"{_THINK} <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>"
)
FAMILIES = {
    "qwen": Family("qwen3", "<|im_end|>", _TAGS),
    "qwen3.5": Family("qwen3_5_think", "<|im_end|>", _TAGS),
    "glm": Family("glm5", "<|observation|>", f"{_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>"),
    "llama3": Family("llama3_1", "<|eot_id|>", "<|python_tag|> <|eom_id|>"),
    "deepseek-v3": Family("deepseekv3_v2", _DEEPSEEK_END, _DEEPSEEK),
    "deepseek-v3.1": Family("deepseekv3_v5", _DEEPSEEK_END, _DEEPSEEK),
    "deepseek-v3.2": Family("", _DEEPSEEK_END, f"{_THINK} ｜DSML｜"),
    "gemma4": Family("gemma4_v10", "<|tool_response>", '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>'),
    "gpt-oss": Family("gptoss", "<|call|>", "<|start|> <|channel|> <|message|> <|end|> <|return|> <|constrain|>"),
}


class Stop(BaseModel, extra="forbid"):
    town: str = Field(max_length=6)
    nights: int = Field(ge=1, le=9)
    then: "Stop | None" = None


class Trip(BaseModel):
    """Plans a trip."""

    code: str = Field(pattern=r"^[0-9]{2}$")
    zip: str = Field(min_length=1, max_length=5)
    by: Literal["rail", "road"] | None
    direct: bool
    stops: list[Stop] = Field(max_length=2)
    note: str | None = Field(None, max_length=4)


TOOLS = [
    {"type": "function", "function": {"name": "trip", "description": "Plans.", "parameters": Trip.model_json_schema()}},
    {"type": "function", "function": {"name": "trip-count.v2"}},
]


def published(name):
    """TRL keeps copies."""
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def source_of(name):
    """DeepSeek's older templates leave out the tools, so their users add a line like this one."""
    if name == "deepseek-v3.2":
        return (files("router.text") / "deepseek_v32.jinja").read_text()
    return "{{ tools | tojson if tools }}" * name.startswith("deepseek") + published(FAMILIES[name].template)


@cache
def tokenizer_of(name, special):
    """Checkpoints differ in whether their markers are special tokens."""
    tokenizer = tokenizers.Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens([FAMILIES[name].stop])
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(FAMILIES[name].markers.split())
    return tokenizer


@cache
def model_of(name, special=False, source=None):
    source, vocabulary = source or source_of(name), Vocabulary(tokenizer_of(name, special), VOCAB_SIZE)
    template = ChatTemplate(source, {"bos_token": "", "eos_token": FAMILIES[name].stop})
    return ServedModel(
        "m", VOCAB_SIZE, 1 << 16, {}, vocabulary, template, reply_format=ReplyFormat.of(source, None, vocabulary)
    )
