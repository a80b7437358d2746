"""Every message reaches the prompt, in the form that its template reads, or the request is refused."""

import json
from pathlib import Path

import pytest
import transformers

from common.checkpoint.files import Files
from common.checkpoint.tokenizer import read_tokenizer
from router.api.http.chat import Conversation
from router.requests.model import ServedModel
from router.text.chat_template import ChatTemplate
from splitfill import InvalidRequestError, StartupError
from tests.support.chat_formats import source_of
from tests.support.checkpoints import SMOLLM, edited

# Like Qwen's, it skips the roles that it does not know, and earlier turns lose their reasoning.
THINKER = """
{%- for message in messages if message.role in ('system', 'user', 'assistant') %}
[{{ message.role }}]{% if loop.last and message.reasoning_content %}({{ message.reasoning_content }}){% endif %}
{{ message.content.split('</think>')[-1] if message.content is string }}
{%- endfor %}
{%- if enable_thinking is false %}(){% endif %}"""
PLAIN = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"
PARTS = "{% for message in messages %}{% for part in message.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
EITHER = """
{%- for message in messages %}
    {%- if message.content is string or message.role == 'system' %}[{{ message.content }}]
    {%- else %}[{{ message.content | map(attribute='text') | join('+') }}]{% endif %}
{%- endfor %}"""
FIRST_SYSTEM = "{% for each in messages %}{{ each.content if loop.first or each.role != 'system' }}{% endfor %}"
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"to": "é", "these": [1, true]}'}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def prompt(template, *messages, **fields):
    template = ChatTemplate(template, {}) if isinstance(template, str) else template
    body = Conversation.model_validate(json.loads(json.dumps({"messages": messages} | fields)))
    return body.text(ServedModel("m", 1, 1, {}, None, template), len)


def template_of(model, model_type="llama", override=None):
    return ChatTemplate.of(read_tokenizer(Files(str(model), None)), model_type, override and str(override))


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (THINKER, [said("developer", "a"), said("user", "b")], "[system]a[user]b"),
        (PLAIN + "{{ 'developer'[:0] }}", [said("developer", "a")], "[developer]a"),
        (PARTS, [said("system", "ab"), said("user", parts("c", "d"))], "[ab][c][d]"),
        (PLAIN, [said("user", parts("a", "b"))], "[user]a\nb"),
        (THINKER, [said("user", parts("a", "b"))], "[user]a\nb"),
        (EITHER, [said("system", parts("a", "b")), said("user", parts("c", "d"))], "[a\nb][c+d]"),
        (THINKER, [said("assistant", "a", reasoning="why")], "[assistant](why)a"),
        (THINKER, [said("assistant", "a", thinking="why", name=None)], "[assistant](why)a"),
        (THINKER, [said("assistant", "x</think>a", reasoning="why"), said("user", "")], "[assistant]a[user]"),
        (PLAIN, [said("assistant", "a", reasoning="", tool_calls=[], refusal=None)], "[assistant]a"),
    ],
)
def test_a_message_is_given_the_form_that_the_template_reads(source, messages, expected):
    assert prompt(source, *messages) == expected


@pytest.mark.parametrize(
    ("source", "messages", "cause"),
    [
        (THINKER, [said("user", "a"), said("tool", "a")], "leaves out message 1, of role 'tool'"),
        (FIRST_SYSTEM, [said("system", "a"), said("user", "b"), said("system", "b")], "leaves out message 2"),
        (PLAIN, [said("assistant", "a", reasoning="why")], "has 'reasoning', for which"),
        (PLAIN, [said("assistant", None, tool_calls=[CALL])], "has 'tool_calls', for which"),
        ("{{ messages.__class__.__name__ }}", [said("user", "a")], "unsafe"),
        ("{{ messages.pop() }}", [said("user", "a")], "unsafe"),
        ("{%", [said("user", "a")], "fails"),
        (None, [said("user", "a")], "--chat-template"),
    ],
)
def test_what_cannot_reach_the_model_is_refused(source, messages, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        prompt(source, *messages)


@pytest.mark.parametrize(("source", "expected"), [(PARTS, "[a][b "), (PLAIN, "[assistant]a\nb ")])
def test_a_message_in_parts_is_continued(source, expected):
    assert prompt(source, said("assistant", parts("a", "b ")), continue_final_message=True) == expected


def test_reasoning_effort_reaches_the_templates_switch():
    question = said("user", "a")
    assert prompt(THINKER, question, reasoning_effort="none") == "[user]a()"
    assert prompt(THINKER, question, reasoning_effort="none", chat_template_kwargs={"enable_thinking": 1}) == "[user]a"
    assert prompt(PLAIN + "{{ reasoning_effort }}", question, reasoning_effort="low") == "[user]alow"
    assert prompt(PLAIN, question, reasoning_effort="none") == "[user]a"
    with pytest.raises(InvalidRequestError, match="no switch for reasoning"):
        prompt(PLAIN, question, reasoning_effort="high")


@pytest.mark.parametrize("options", [{"add_generation_prompt": True}, {"continue_final_message": True}])
def test_a_published_template_renders_as_in_transformers(options):
    messages = [said("user", "hello 東京"), said("assistant", "The ")]
    theirs = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(messages, tokenize=False, **options)
    assert prompt(template_of(SMOLLM), *messages, **options) == theirs


def test_templates_are_found_wherever_they_are_saved(tiny, tmp_path):
    def source(label):
        return "{% generation %}" + label + "{{ messages[0].content | tojson }}{{ eos_token }}{% endgeneration %}"

    def label(**options):
        return prompt(template_of(model, **options), said("user", "<é>")).removesuffix('"<é>"<eos>')

    model = Path(edited(tiny("llama"), tmp_path, "tokenizer_config.json", chat_template=None))
    assert template_of(model) is None
    (model / "chat_template.json").write_text(json.dumps({"chat_template": source("processor")}))
    assert label(model_type="deepseek_v32") == "processor"
    named = [{"name": name, "template": source(name)} for name in ("tool_use", "default")]
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": named, "eos_token": "<eos>"}))
    assert label() == "default"
    assert prompt(template_of(model), said("user", "a"), chat_template_kwargs={"tools": [1]}).startswith("tool_use")
    (model / "chat_template.jinja").write_text(source("file"))
    assert label() == "file"
    (tmp_path / "own.jinja").write_text(source("flag") + "\n", "utf-8-sig", newline="\r\n")
    assert label(override=tmp_path / "own.jinja") == "flag"


@pytest.mark.parametrize(("text", "cause"), [(None, "No such file"), ("\n", "is empty"), ("a\n{% if %}", "line 2")])
def test_a_bad_file_for_the_flag_stops_the_start(tiny, tmp_path, text, cause):
    if text:
        (tmp_path / "own.jinja").write_text(text)
    with pytest.raises(StartupError, match=cause):
        template_of(tiny("llama"), override=tmp_path / "own.jinja")


HISTORY = [said("system", "S"), said("user", "Q"), said("assistant", "A", reasoning="old"), said("user", "R")]
ASKED = "<bos>S<｜User｜>Q<｜Assistant｜></think>A<eos><｜User｜>R"
CALLED = [said("assistant", None, reasoning="new", tool_calls=[CALL, CALL]), said("tool", "1"), said("tool", "2")]
INVOKE = (
    '<｜DSML｜invoke name="add">\n<｜DSML｜parameter name="to" string="true">é</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="these" string="false">[1, true]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
)


@pytest.mark.parametrize(
    ("messages", "fields", "expected"),
    [
        (HISTORY, {}, ASKED + "<｜Assistant｜></think>"),
        (HISTORY, {"add_generation_prompt": False}, ASKED),
        (HISTORY, {"chat_template_kwargs": {"thinking": True}}, ASKED + "<｜Assistant｜><think>"),
        (HISTORY[:3], {"continue_final_message": True}, "<bos>S<｜User｜>Q<｜Assistant｜></think>A"),
        (
            HISTORY + CALLED,
            {"reasoning_effort": "high"},
            f"{ASKED}<｜Assistant｜><think>new</think>\n\n<｜DSML｜function_calls>\n{INVOKE * 2}"
            "</｜DSML｜function_calls><eos>"
            "\n\n<function_results>\n<result>1</result>\n<result>2</result>\n</function_results>\n\n<think>",
        ),
    ],
)
def test_deepseek_v32_has_a_template_of_ours(tiny, tmp_path, messages, fields, expected):
    model = edited(tiny("llama"), tmp_path, "tokenizer_config.json", chat_template=None, bos_token="<bos>")
    assert prompt(template_of(model, "deepseek_v32"), *messages, **fields) == expected


@pytest.mark.parametrize(("messages", "system"), [(HISTORY, "S"), (HISTORY[1:], "")])
def test_deepseek_v32_declares_tools_after_the_system_message(messages, system):
    tools = [{"type": "function", "function": {"name": name}} for name in "aé"]
    text = prompt(source_of("deepseek-v3.2"), *messages, tools=tools)
    assert text.startswith(f"{system}\n\n## Tools\n\n")
    assert '<functions>\n{"name": "a"}\n{"name": "é"}\n</functions>\n<｜User｜>Q' in text
