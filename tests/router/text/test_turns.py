"""The assistant's turns in published templates, against the masks of TRL's tagged copies of them."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers

from router.text.chat_template import ChatTemplate
from router.text.turns import rendered
from router.text.vocabulary import Vocabulary
from splitfill import InvalidRequestError
from tests.support.checkpoints import byte_level_tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
STOPS = ("<eos>", "<|END_OF_TURN_TOKEN|>", "<|call|>", "<|observation|>", "<|tool_response>")


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


PLAIN = chat("Say <b>this</b> ", "東京 <b>fox</b>", "Say it again", "東京 <b>fox</b>", "And?", "Say it again")
CALLING = [
    *chat("Add"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "add", "tool_call_id": "abcdefghi", "content": "2"},
    {"role": "assistant", "content": "Two."},
]


def turns_of(source, messages, tools=None):
    """The text of each turn, the whole with its mask, and the tokenizer, in which the template's tags are tokens."""
    pipeline = byte_level_tokenizer()._tokenizer
    pipeline.add_special_tokens(sorted({*STOPS, *re.findall(r"<[|｜][^<> {}'\"]*>|<\w+\|>|<\w+_of_\w+>", source)}))
    template = ChatTemplate(source, {"bos_token": "", "eos_token": "<eos>"})
    vocabulary, stops = Vocabulary(pipeline, pipeline.get_vocab_size()), list(map(pipeline.token_to_id, STOPS))
    whole = rendered(template, vocabulary, stops, messages, tools)
    return [pipeline.decode(whole.tokens[turn].tolist(), False) for turn in whole.turns.values()], whole, pipeline


def published(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@pytest.mark.parametrize(
    ("name", "messages"),
    [(name, PLAIN) for name in ("smollm2", "llama3", "llama3_2", "gemma", "gemma3", "qwen2_5", "mistral", "lfm2")]
    + [(name, CALLING) for name in ("qwen2_5", "llama3_1", "qwen3_instruct_2507", "mistral_large_4")],
)
def test_turns_are_trls_without_the_line_end_after_them(name, messages):
    tools = TOOLS if messages is CALLING else None
    _, whole, pipeline = turns_of(published(name), messages, tools)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline, eos_token="<eos>")
    theirs = tokenizer.apply_chat_template(
        messages, tools, chat_template=published(f"{name}_training"), return_assistant_tokens_mask=True, bos_token=""
    )
    ids, mask = theirs["input_ids"], [*theirs["assistant_masks"], 0]
    expected = [at for at, token in enumerate(ids) if mask[at] and (mask[at + 1] or pipeline.decode([token]) != "\n")]
    assert whole.tokens.tolist() == ids
    assert [at for turn in whole.turns.values() for at in turn] == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", ["<table><|im_end|>", "<think>\nso\n</think>\n\nYes.<|im_end|>"]),
        ("qwen3_5_think", ["<table><|im_end|>", "so\n</think>\n\nYes.<|im_end|>"]),
        ("deepseek_r1_distill", ["\n\n<table><｜end▁of▁sentence｜>", "\n\nYes.<｜end▁of▁sentence｜>"]),
        ("glm4moe", ["\n<think></think>\n<table><|user|>", "\n<think>so</think>\nYes."]),
    ],
)
def test_templates_that_drop_earlier_reasoning(name, expected):
    messages = chat("Hi", "<think>\nhm\n</think>\n\n<table>", "More?", "<think>\nso\n</think>\n\nYes.")
    assert turns_of(published(name), messages)[0] == expected


def test_a_tools_answer_is_never_scored():
    call, answer = turns_of(published("gptoss"), CALLING, TOOLS)[0]
    assert (call.endswith('{"a": 1}<|call|>'), answer) == (True, "<|channel|>final<|message|>Two.<|return|>")
    assert turns_of(published("gemma4"), CALLING)[0] == [
        "<|tool_call>call:add{a:1}<tool_call|><|tool_response>",
        "Two.<turn|>",
    ]
    by_user = chat("Add", "<think>\nhm\n</think>\n\nAdding", "<tool_response>\n2\n</tool_response>", "Two.")
    assert turns_of(published("qwen3"), by_user)[0][0] == "<think>\nhm\n</think>\n\nAdding<|im_end|>"


def test_turns_that_are_first_adjacent_or_empty():
    roles = ("assistant", "assistant", "user", "assistant", "user", "assistant")
    messages = [{"role": role, "content": text} for role, text in zip(roles, ["a", "b", "", "", "c", "d"], strict=True)]
    assert turns_of(published("smollm2"), messages)[0] == [f"{text}<|im_end|>" for text in ("a", "b", "", "d")]


def test_a_template_without_tags():
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    assert turns_of(source, chat("the", "lazy dog", "and", "fox"))[0] == [" lazy dog", " fox"]


def test_what_cannot_be_found_is_refused():
    with pytest.raises(InvalidRequestError, match="cannot be found"):
        turns_of("{% for m in messages %}{{ m.content }}{{ m.content | length }}{% endfor %}", PLAIN)
    with pytest.raises(InvalidRequestError, match="leaves out the tool call"):
        turns_of("{% for m in messages %}{{ m.content }}{{ 1 if m.tool_calls }}{% endfor %}", CALLING)
