"""Each format reads what its publisher's chat template writes, and its grammar allows just what it reads."""

import contextlib
import json
import random
from dataclasses import replace
from functools import cache

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_parsing import parse_response
from trl import chat_template_utils as trl

from common.checkpoint.files import Files
from common.checkpoint.tokenizer import read_tokenizer
from common.grammar import Grammars, error_of
from common.protocol.records import bare
from router.api.http.chat import Chat, ChatRequest, Conversation
from router.api.http.results import Results, Spans
from router.requests.calls import Part
from router.requests.reading import Span
from router.text.output_text import OutputText
from router.text.replies import parser
from router.text.replies.format import ReplyFormat, Stage, _built_in
from router.text.replies.grammar import reply_grammar
from router.text.replies.tools import Tool
from splitfill import InvalidRequestError, StartupError
from tests.support.chat_formats import FAMILIES, TOOLS, Trip, model_of, published, source_of
from tests.support.checkpoints import VOCAB_SIZE, edited

QUESTION = [{"role": "user", "content": "Where to?"}]
# In the order of the schema, which is the one that a grammar allows.
TRIP = {"code": "07", "zip": " 75\n", "by": None, "direct": True, "stops": [{"town": 'é"}', "nights": 2}], "note": "1"}
STRICT = [{"type": "function", "function": each["function"] | {"strict": True}} for each in TOOLS]
SERIAL, REASONING = ("llama3", "gpt-oss"), [name for name in FAMILIES if name != "llama3"]
each_format = pytest.mark.parametrize("name", FAMILIES)
either_kind = pytest.mark.parametrize("special", [False, True], ids=["added", "special"])


def chat(model, **fields):
    thinks = {"chat_template_kwargs": {"thinking": True, "enable_thinking": True}}
    body = json.loads(json.dumps({"messages": QUESTION, "tools": TOOLS} | thinks | fields))
    return Chat(ChatRequest.model_validate(body), model)


def ids_of(model, text):
    return model.vocabulary.encode(text, False)[0].tolist() if text else []


def read(model, output, step=10**9, reason="stop", **fields):
    """The reasoning, content and calls of an output that comes `step` tokens at a time."""
    tokens, dialect = ids_of(model, output) if isinstance(output, str) else output, chat(model, **fields)
    tokens = tokens + [min(model.vocabulary.special - {0})] * (reason == "stop")
    text = OutputText(model.vocabulary, (), fields.get("skip_special_tokens", True))
    reasoning, content, calls = "", "", []
    for start in range(0, len(tokens), step):
        for at, token in enumerate(piece := tokens[start : start + step], start + 1):
            text.push(token, silent=at == len(tokens) and reason == "stop", last=at == len(tokens), may_stop=True)
        ending = (reason, tokens[-1] if reason == "stop" else None) if start + step >= len(tokens) else ()
        span = Span(0, start, bare(np.array(piece, np.int32)), text.take(False), *ending)
        dialect.receive([Part(0, span)])
        message = dialect.choice(Results(0), 0, Spans([span]))["message"]
        reasoning, content = reasoning + message.get("reasoning", ""), content + (message["content"] or "")
        calls += [call["function"] for call in message.get("tool_calls", ())]
    return reasoning, content, [(call["name"], json.loads(call["arguments"])) for call in calls]


def written(model, calls, content="", reasoning=""):
    """What the chat template writes for this reply, up to its stop token."""
    made = [{"type": "function", "function": {"name": name, "arguments": json.dumps(each)}} for name, each in calls]
    reply = {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": made}
    prompt = chat(model).queries[0].prompts[0].content
    variables = {"add_generation_prompt": False, "thinking": True, "enable_thinking": True}
    body = Conversation(messages=[*QUESTION, reply], tools=TOOLS, chat_template_kwargs=variables)
    whole = body.text(model, len)
    if "<｜tool▁calls▁begin｜>" in whole:  # DeepSeek V3's templates never write reasoning
        return (
            reasoning
            + "</think>" * prompt.rstrip().endswith("<think>")
            + whole.rpartition("<｜Assistant｜>")[2].removeprefix("</think>").removesuffix("<｜end▁of▁sentence｜>")
        )
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).split(model.chat_template._special_tokens["eos_token"])[0]


@cache
def grammars(vocabulary):
    return Grammars(vocabulary.token_bytes, vocabulary.special)


def matcher_of(model, **fields):
    matcher = grammars(model.vocabulary).matcher(chat(model, **fields).queries[0].reply_grammar)
    assert not matcher.is_error(), error_of(matcher)
    return matcher


def accepts(model, text, **fields):
    matcher, tokens = matcher_of(model, **fields), ids_of(model, text)
    for token in tokens:
        if not (matcher.compute_bitmask()[token >> 3] >> (token & 7) & 1 and matcher.consume_token(token)):
            return False
    return matcher.is_accepting() or matcher.try_consume_tokens(ids_of(model, "<|call|>")) == 1


def sampled(model, seed, **fields):
    """A random walk through the grammar, which likes markers and so ends soon."""
    matcher, draw, tokens = matcher_of(model, **fields), random.Random(seed), []
    liking = [30 if len(data) > 4 else 6 if data in b'<>/"\n{}|' else 1 for data in model.vocabulary.token_bytes]
    closers = [ids_of(model, text) for text in ("\n</parameter>\n", "</｜DSML｜parameter>\n", "</")]
    while len(tokens) < 20000:
        if matcher.is_accepting() and (matcher.is_stopped() or draw.random() < 0.3):
            return tokens
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))
        allowed = allowed[allowed < VOCAB_SIZE].tolist()
        if not allowed and matcher.is_accepting():
            return tokens
        new = draw.choices(allowed, [liking[token] for token in allowed])
        if draw.random() < 0.1 and matcher.validate_tokens(closer := draw.choice(closers)) == len(closer):
            new = closer
        assert matcher.consume_tokens(new), error_of(matcher)
        tokens += new
    raise AssertionError(model.vocabulary.prompt_texts(tokens))


@each_format
@either_kind
def test_what_the_chat_template_writes_is_read_back_and_allowed(name, special):
    model = model_of(name, special)
    calls = [("trip", TRIP), ("trip-count.v2", {})][: 1 if name in SERIAL else 2]
    reasoning = "" if name in ("llama3", "deepseek-v3") else "By <b>rail</b>?"
    text = written(model, calls, reasoning=reasoning)
    for step in (1, 3, 10**9):
        assert read(model, text, step) == (reasoning, "", calls)
    if name == "gemma4":
        assert '<|"|>07<|"|>' in text  # a grammar can force a pattern only on JSON's own strings
        text = text.replace('<|"|>07<|"|>', '"07"')
    text = text.replace("\n07\n", '\n"07"\n').replace('"true">07<', '"false">"07"<').replace(">07<", '>"07"<')
    assert read(model, text) == (reasoning, "", calls)
    assert accepts(model, text, tool_choice="required") and accepts(model, text, tools=STRICT)
    assert accepts(model, text, response_format={"type": "json_object"})
    assert accepts(model, text, tool_choice="required", parallel_tool_calls=False) == (len(calls) == 1)
    for right, wrong in (('"07"', '"7"'), ("direct", "indirect"), ("trip", "trap")):
        assert not accepts(model, text.replace(right, wrong), tools=STRICT)
    assert read(model, text, parallel_tool_calls=False)[2] == calls[:1]


@pytest.mark.parametrize("name", ["qwen", "deepseek-v3", "gemma4", "gpt-oss"])
@either_kind
def test_a_model_that_may_reason_may_also_call_at_once(name, special):
    model = model_of(name, special)
    text = written(model, [("trip-count.v2", {})]).rpartition("</think>")[2].lstrip("\n")
    for fields in ({"tool_choice": "required"}, {"tools": STRICT}, {"response_format": {"type": "json_object"}}):
        assert accepts(model, text, **fields)


@pytest.mark.parametrize(
    ("name", "templates"),
    [
        ("qwen", "qwen2_5 qwen3_instruct_2507 qwen3_thinking_2507 qwen3_vl"),
        ("qwen3.5", "qwen3_5_nothink qwen3_6 qwen3_8 qwen3_coder nemotron_3_nano"),
        ("glm", "glm4moe glm4_7 glm5_1"),
        ("llama3", "llama3_2"),
        ("deepseek-v3", "deepseekv3 deepseekv3_v3 deepseekv3_v4 deepseek_r1_distill"),
        ("deepseek-v3.1", "deepseekv3_v6"),
        ("gemma4", "gemma4 gemma4_v5 diffusion_gemma"),
    ],
)
def test_a_familys_other_templates_get_its_format(name, templates):
    for template in templates.split():
        source = "{{ tools | tojson if tools }}" * name.startswith("deepseek") + published(template)
        model, thinks = model_of(name, source=source), "</think>" in source or name == "gemma4"
        assert model.reply_format.syntax.call_open == model_of(name).reply_format.syntax.call_open
        assert model.reply_format.reasons == thinks
        text = written(model, [("trip", TRIP)], reasoning="Hm." * (thinks and "deepseek" not in name))
        assert read(model, text)[2] == [("trip", TRIP)], template


@pytest.mark.parametrize(("template", "found"), [("smollm2", 0), ("gemma3", 0), ("mistral", 0), ("olmo3_think", 1)])
def test_other_families_get_no_calls(template, found):
    form = ReplyFormat.of(published(template) + "</think>" * found, None, model_of("qwen").vocabulary)
    assert (list(form.template.fields) if form else []) == ["reasoning_content", "content"] * found


@each_format
@either_kind
@pytest.mark.parametrize("fields", [{"tool_choice": "required"}, {"tools": STRICT}], ids=["required", "strict"])
def test_whatever_the_grammar_allows_is_read_as_valid_calls(name, special, fields):
    model, schemas = model_of(name, special), {"trip": Trip.model_json_schema(), "trip-count.v2": {"maxProperties": 0}}
    for seed in range(6):
        _, content, calls = read(model, sampled(model, seed, **fields), **fields)
        assert "tools" in fields or (calls and not content), content
        for tool, arguments in calls:
            jsonschema.validate(arguments, schemas[tool])


@pytest.mark.parametrize("name", REASONING)
@either_kind
def test_a_constraint_starts_after_the_reasoning_and_is_the_content(name, special):
    model, texts = model_of(name, special), [" <think>a</think> ", "\n\n\nb<tool_call>", "<|end|>\n", "c<|channel>"]
    fields, thoughts = {"structured_outputs": {"choice": texts[1:]}, "tools": []}, set()
    for seed in range(15):
        reasoning, content, _ = read(model, sampled(model, seed, **fields), step=2, **fields)
        assert content in texts[1:]
        thoughts.add(bool(reasoning))
    assert True in thoughts


@each_format
@either_kind
def test_with_tools_and_a_format_the_model_may_do_either(name, special):
    model, schema = model_of(name, special), {"properties": {"name": {"enum": ["<tool_call>"]}}, "required": ["name"]}
    schema |= {"type": "object", "additionalProperties": False}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    kinds = set()
    for seed in range(200):
        _, content, calls = read(model, sampled(model, seed, **fields), **fields)
        assert bool(calls) != bool(content) and (calls or json.loads(content) == {"name": "<tool_call>"})
        if len(kinds := kinds | {bool(calls)}) == 2:
            return
    raise AssertionError(kinds)


@each_format
@settings(max_examples=30)
@given(data=st.data())
def test_the_message_is_the_same_however_the_stream_is_cut(name, data):
    model = model_of(name, data.draw(st.booleans()))
    whole = written(model, [("trip", TRIP)], reasoning="Hm." * (name not in ("llama3", "deepseek-v3")))
    cuts = st.tuples(*[st.integers(0, len(whole))] * 2).map(lambda pair: whole[min(pair) : max(pair)])
    bits = st.sampled_from([whole, *FAMILIES[name].markers.split(), "\n", " " * 300, "a", '"', "<", "}", "é"])
    pieces = data.draw(st.lists(st.tuples(cuts | bits, st.booleans()), min_size=1, max_size=6))
    tokens = [t for text, spelt in pieces for each in (text if spelt else [text]) for t in ids_of(model, each)] or [65]
    fields = {
        "reason": data.draw(st.sampled_from(["stop", "length"])),
        **{name: data.draw(st.booleans()) for name in ("skip_special_tokens", "separate_reasoning")},
        **data.draw(st.sampled_from([{}, {"tools": []}, {"response_format": {"type": "json_object"}}])),
    }
    expected = read(model, tokens, **fields)
    assert read(model, tokens, 1, **fields) == read(model, tokens, data.draw(st.integers(2, 30)), **fields) == expected


COUNT = '<tool_call>\n{"name": "trip-count.v2", "arguments": {}}\n</tool_call>'
COUNTED = [("trip-count.v2", {})]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", " a <think>b</think> \n"),
        ("qwen", 'a\n<tool_call>\n{"name": "trip", "arguments": {"a": }}\n</tool_call> b'),
        ("qwen", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "trip", "parameters": {"a": 1}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "trip", "arguments": [1]}</tool_call>'),
        ("qwen", '<tool_call>{"name": "trip", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "trip", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("qwen", "<tool_call>" + "[" * 3000 + "</tool_call>"),
        ("qwen", "a <tool_ca"),
        ("qwen3.5", "<tool_call>\n<function=trip>\n<parameter=zip>\n1\n</parameter>\n"),
        ("qwen3.5", "<tool_call>\n<function=trip>\n<parameter=zip>\n1\n</function>\n</tool_call>"),
        ("llama3", '{"name": "Ada", "parameters": {"a": 1}}'),
        ("gpt-oss", "no channel"),
    ],
    ids=lambda each: each[:40],
)
def test_text_that_does_not_parse_stays_content(name, text):
    plain = {"chat_template_kwargs": {"enable_thinking": False}} if name == "qwen3.5" else {}
    assert read(model_of(name), text, 1, "length", **plain) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text", "fields", "expected"),
    [
        ("qwen", f"<think>\na\n</think>\n\nb\n{COUNT}\nc\n", {}, ("a", "b\nc\n", COUNTED)),
        ("qwen", f"<think>{COUNT}</think>", {}, (COUNT, "", [])),
        ("qwen", f"<tool_call>x</tool_call>\n{COUNT}", {}, ("", "<tool_call>x</tool_call>", COUNTED)),
        ("qwen", COUNT.removesuffix("</tool_call>"), {}, ("", "", COUNTED)),
        ("qwen", COUNT.replace("{}", '{"NaN": -1e400}'), {}, ("", "", [("trip-count.v2", {"NaN": -1e400})])),
        ("qwen", COUNT.replace("{}", '"{}"'), {}, ("", "", COUNTED)),
        (
            "qwen",
            COUNT.replace("{}", '{"a": "\\"</tool_call>"}'),
            {},
            ("", "", [(COUNTED[0][0], {"a": '"</tool_call>'})]),
        ),
        ("qwen", f"<think>a</think>{COUNT}", {"tool_choice": "none"}, ("a", COUNT, [])),
        ("qwen", f"<think>a</think> b{COUNT}", {"separate_reasoning": False}, ("", "<think>a</think> b", COUNTED)),
        ("qwen", "<think>a</think>b", {"include_reasoning": False}, ("", "b", [])),
        ("qwen3.5", "never ends", {"reason": "length"}, ("never ends", "", [])),
        (
            "llama3",
            '<|python_tag|>{"type": "function", "name": "trip-count.v2", "parameters": {}}',
            {},
            ("", "", COUNTED),
        ),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary<|message|>b<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.trip-count.v2 <|constrain|>json<|message|>{}",
            {},
            ("a", "b", COUNTED),
        ),
        ("gpt-oss", "<|channel|>final<|message|> a ", {"skip_special_tokens": False}, ("", " a ", [])),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "",
)
@either_kind
def test_replies_as_models_write_them(name, special, text, fields, expected):
    if special and "<" in "".join(expected[:2]) + str(expected[2]):  # or they would be skipped
        fields = fields | {"skip_special_tokens": False}
    assert read(model_of(name, special), text, 1, **fields) == expected


def test_only_a_special_token_itself_is_markup():
    model = model_of("qwen", special=True)
    assert read(model, [token for each in COUNT for token in ids_of(model, each)], 1) == ("", COUNT, [])
    for length in (1, parser._PIECE_CHARS - 3):
        assert read(model, "a" * length + "<tool_call>b") == ("", "a" * length + "b", [])


@pytest.mark.parametrize(
    ("name", "begun", "text", "expected"),
    [
        ("qwen", "It is <tool", " far <think>", ("", " far <think>", [])),
        ("qwen", COUNT[:30], COUNT[30:], ("", "", COUNTED)),
        ("qwen", COUNT, "Done.", ("", "Done.", [])),
        ("gpt-oss", "It is", " far", ("", " far", [])),
        ("deepseek-v3", "<think>So", " far</think>No", (" far", "No", [])),
    ],
)
def test_a_message_that_is_continued_is_not_repeated(name, begun, text, expected):
    messages = [*QUESTION, {"role": "assistant", "content": begun}]
    assert read(model_of(name), text, 1, messages=messages, continue_final_message=True) == expected


@each_format
def test_parsing_is_linear(name, monkeypatch):
    """It counts the characters that each scan has before it."""
    model, scanned, scan = model_of(name), [], parser.ReplyParser._scan
    monkeypatch.setattr(
        parser.ReplyParser, "_scan", lambda self, is_last: (scanned.append(len(self._text)), scan(self, is_last))
    )
    call = written(model, [("trip", TRIP)], reasoning="Hm." * (name == "glm"))
    for text in (" " * 4000, call[: len(call) // 2] + "\n" * 4000, call[:12] + " " * 4000):
        scanned.clear()
        read(model, text, 1)
        assert sum(scanned) < 256 * len(text)


@pytest.mark.parametrize(
    ("name", "own"),
    [("qwen", "qwen3"), ("qwen3.5", "qwen3_5"), ("gemma4", "gemma4"), ("gpt-oss", "gptoss"), ("glm", "glm4moe")],
)
def test_a_checkpoints_own_template_is_read_as_transformers_reads_it(name, own):
    model, template = model_of(name, special=True), getattr(trl, f"{own}_template")
    model = replace(model, reply_format=ReplyFormat.of(source_of(name), template, model.vocabulary))
    assert model.reply_format.template.defaults == {"role": "assistant"}
    text = written(model, [("trip", {"zip": "75", "direct": True})], reasoning="Hm.")
    prefix = chat(model).queries[0].prompts[0].content
    message = parse_response(text + FAMILIES[name].stop * (name != "glm"), template, prefix=prefix, tools=TOOLS)
    calls = [(each["function"]["name"], each["function"]["arguments"]) for each in message["tool_calls"]]
    assert read(model, text, 1) == read(model, text) == ("Hm.", "", calls)


@each_format
def test_transformers_takes_our_templates(name):
    model = model_of(name)
    text = written(model, [("trip", {"zip": "a", "direct": True})], reasoning="Hm." * (name == "glm"))
    text += FAMILIES[name].stop * (name in SERIAL)
    prefix = chat(model).queries[0].prompts[0].content
    [call] = parse_response(text, _built_in()[name]["template"], prefix=prefix, tools=TOOLS)["tool_calls"]
    assert call["function"] == {"name": "trip", "arguments": {"zip": "a", "direct": True}}


OWN = {"start_anchor": "[assistant]", "fields": {"content": {}, "thinking": {"open": "((", "close": "))"}}}


def test_a_template_may_begin_with_reasoning():
    own = OWN | {"fields": {"thinking": {"close": "))"}, "content": {"open": "=>"}}}
    model = replace(model_of("qwen"), reply_format=ReplyFormat.of("", own, model_of("qwen").vocabulary))
    assert read(model, "a ))\n=>b", 1, tools=[]) == ("a", "b", [])


def test_the_format_comes_from_the_flag_or_the_checkpoint(tiny, tmp_path, caplog):
    def opening(own=None, choice=None):
        form = ReplyFormat.of(source_of("qwen"), own, model_of("qwen").vocabulary, choice and str(choice))
        return form and next(each.open_literals[0] for each in form.template.fields.values() if each.open_literals)

    folder = edited(tiny("llama"), tmp_path, "tokenizer_config.json", response_template=OWN)
    assert opening(own := read_tokenizer(Files(folder, None)).response_template) == "(("
    assert [opening(own, choice) for choice in ("gemma4", "none")] == ["<|channel>thought", None]
    (tmp_path / "a.json").write_text(json.dumps(OWN, indent=2), "utf-8-sig", newline="\r\n")
    (tmp_path / "a.toml").write_text('[template]\nstart_anchor = "a"\nfields.thinking.open = "é"', "utf-16")
    assert [opening(None, tmp_path / name) for name in ("a.json", "a.toml")] == ["((", "é"]
    assert opening({"fields": 1}) == "<think>" and "response_template" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("qwen4", None, "one of deepseek-v3, "),
        ("a.json", "{", "line 1"),
        ("a.json", '{"fields": {"content": {}}}', "start_anchor"),
        ("a.toml", "[syntax]", r"\[template\]"),
        ("a.toml", 'template = {start_anchor = "a", fields.content = {}}\nsyntax.quotes = "a"', "quotes"),
        ("a.toml", 'template = {start_anchor = "a", fields.content = {}}\nsyntax.reasoning = ["a"]', "a pair"),
    ],
)
def test_a_bad_value_of_the_flag_stops_the_start(tmp_path, name, text, cause):
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(StartupError, match=cause):
        ReplyFormat.of("", None, model_of("qwen").vocabulary, str(tmp_path / name))


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f"} | function}]}


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("qwen", {"tools": [{"type": "custom", "custom": {}}]}, "tools.0 must have the form"),
        ("qwen", {"tools": TOOLS * 2}, "Two tools"),
        ("qwen", tool(name="a b"), "has the name"),
        ("qwen", tool(parameters={"type": "array"}), "schema of an object"),
        ("qwen", tool(parameters={"properties": [1]}, strict=True), "no valid JSON schema"),
        ("qwen", {"tools": [], "tool_choice": "required"}, "no tools"),
        ("qwen", {"tool_choice": tool()["tools"][0]}, "not among the tools"),
        ("qwen", {"tool_choice": {"type": "allowed_tools"}}, "mode"),
        ("qwen", {"include_reasoning": False, "separate_reasoning": False}, "Drop one"),
        ("qwen3.5", tool(parameters={"minProperties": 1}, strict=True), "each argument by itself"),
        ("glm", tool(parameters={"properties": {"<": {}}}, strict=True), "cannot write"),
        ("gpt-oss", {"reasoning_effort": "none"}, "low, medium, high"),
    ],
)
def test_refusals(name, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        chat(model_of(name), **fields)


KEYWORDS = [
    "type",
    "properties",
    "required",
    "items",
    "enum",
    "const",
    "anyOf",
    "$ref",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
    "a",
]
JUNK = st.recursive(
    st.sampled_from([None, True, -1, 2, 0.5, "a", "#", "#/properties/a", "string", "array", "object", "null"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
)


@given(name=st.sampled_from(["qwen", "qwen3.5", "gemma4"]), schema=JUNK, strict=st.booleans())
def test_any_schema_gives_a_grammar_or_a_refusal(name, schema, strict):
    form, tools = model_of(name).reply_format, [Tool("f", {"properties": {"a": schema}}, strict)]
    with contextlib.suppress(InvalidRequestError):
        assert reply_grammar(form, Stage.START, "", tools).startswith("start:")
    assert tools[0].typed("a", "[1") == "[1"


@pytest.mark.parametrize("name", ["qwen3.5", "glm", "deepseek-v3.2", "gemma4"])
@pytest.mark.parametrize("least", [1, 2])
def test_a_string_with_wide_bounds_can_be_forced(name, least):
    model, text = model_of(name), {"type": "string", "minLength": least, "maxLength": 50000}
    fields = tool(parameters={"properties": {"a": text}, "required": ["a"]}) | {"tool_choice": "required"}
    assert accepts(model, written(model, [("f", {"a": "x" * least})], reasoning="Hm."), **fields) == (least == 1)
    assert not accepts(model, written(model, [("f", {"a": ""})], reasoning="Hm."), **fields)


def test_what_a_model_cannot_do_is_refused():
    with pytest.raises(InvalidRequestError, match="leaves out tools"):
        chat(r1 := model_of("deepseek-v3", source=published("deepseekv3")))
    with pytest.raises(InvalidRequestError, match="always opens reasoning"):
        chat(r1, tools=[], reasoning_effort="none", chat_template_kwargs={})
    with pytest.raises(InvalidRequestError, match="--response-template"):
        chat(replace(model_of("qwen"), reply_format=None))
    own = ReplyFormat.of("", trl.qwen3_template, r1.vocabulary)
    with pytest.raises(InvalidRequestError, match="parsed but not forced"):
        chat(replace(model_of("qwen"), reply_format=own), tool_choice="required")


@each_format
def test_a_reply_can_be_sent_back_whole(name):
    call = {"id": "call_1", "type": "function", "function": {"name": "trip", "arguments": '{"zip": "75001"}'}}
    reply = {"role": "assistant", "content": "Wait.", "tool_calls": [call]}
    reply |= dict.fromkeys(("reasoning", "reasoning_content"), "Hm.") if name in REASONING else {}
    messages = [*QUESTION, reply, {"role": "tool", "tool_call_id": "call_1", "content": "Booked"}]
    prompt = chat(model_of(name), messages=messages).queries[0].prompts[0].content
    assert prompt.index("trip-count.v2") < prompt.index("75001") < prompt.index("Booked")
