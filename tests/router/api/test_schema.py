"""Valid and nearly valid bodies, drawn from the OpenAPI schema, never get a 500."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from router.api.http.server import _ROUTES
from tests.support.checkpoints import edited
from tests.support.clusters import in_process
from tests.support.replies import events, ok, refusal

USUAL = {
    "integer": st.integers(0, 4),
    "number": st.sampled_from([0.5, 1.0, 0.0]),
    "string": st.sampled_from(["user", "the dog", "你好", "<eos>", ""]),
    "boolean": st.booleans(),
    "null": st.none(),
}
EDGES = [-1, -2, 333, 2**31, 2**63 - 1, 2**63, -(2**63), 2**64, 1e308, 1e-320, -0.5, "nan", "inf", "\0", "\ud800", "1"]
ODD = st.sampled_from([*EDGES, None, True, [], [[]], {}, [None], [[1], 1], [-1], [[-1]], [2**63], {"1": 1}, [{}]])
# What a route needs beyond what its schema requires.
NEEDED = {"/v1/chat/completions": [["messages"]], "/generate": [["text"], ["input_ids"]]}
NEEDED |= {"/tokenize": [["prompt"], ["messages"]]}


@pytest.fixture(scope="module")
def short(tiny, tmp_path_factory):
    """Requests that set no max_tokens end soon."""
    model = edited(tiny("llama"), tmp_path_factory.mktemp("short"), "generation_config.json", max_new_tokens=3)
    with in_process(model, max_model_len=160) as handle:
        yield handle


def values(schema, known, needed=()):
    if "$ref" in schema:
        return values(known[schema["$ref"].rpartition("/")[2]], known, needed)
    if "anyOf" in schema:
        return st.one_of([values(each, known) for each in schema["anyOf"]])
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    if schema.get("type") == "array":
        return st.lists(values(schema["items"], known), min_size=1, max_size=3)
    if "properties" in schema:
        fields = {name: values(each, known) for name, each in schema["properties"].items()}
        some = st.lists(st.sampled_from(sorted(fields)), max_size=5)
        given = [*schema.get("required", ()), *needed, *({"content"} & fields.keys())]
        return some.flatmap(lambda names: st.fixed_dictionaries({name: fields[name] for name in given + names}))
    if schema.get("type") == "object":
        inner = schema.get("additionalProperties")
        keys = st.sampled_from(["1", "7", "type", "text", "function", "messages", "tools"])
        return st.dictionaries(keys, values(inner, known) if isinstance(inner, dict) else ODD, max_size=2)
    return USUAL[schema["type"]]


def spoiled(draw, value):
    """With one value, at any depth, replaced by an odd one."""
    places = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    if not places or not draw(st.integers(0, 5)):
        return draw(ODD)
    place, value = draw(st.sampled_from(places)), value.copy()
    value[place] = spoiled(draw, value[place])
    return value


@pytest.mark.parametrize("route", [route for route, *_ in _ROUTES])
def test_no_body_gets_a_500(short, route):
    described, statuses = ok(short.http.get("/openapi.json")), set()
    schema = described["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
    bodies = st.one_of([values(schema, described["components"]["schemas"], each) for each in NEEDED.get(route, [()])])

    @settings(max_examples=80, suppress_health_check=list(HealthCheck))
    @given(body=bodies, spoil=st.booleans(), data=st.data())
    def check(body, spoil, data):
        reply = short.http.post(route, content=json.dumps(spoiled(data.draw, body) if spoil else body))
        statuses.add(reply.status_code)
        if reply.status_code != 200:
            refusal(reply, 404 if reply.status_code == 404 else 400)
        elif reply.headers["content-type"] == "application/json":
            ok(reply)
        else:
            assert not any("error" in event for event in events(reply))

    check()
    assert {200, 400} <= statuses


def test_routes_without_a_schema_take_any_body(short):
    for route, methods in ok(short.http.get("/openapi.json"))["paths"].items():
        for method in (method for method, described in methods.items() if "requestBody" not in described):
            for body in (b"", b"{", b'{"a": 1}'):
                path = route.replace("{name}", short.model)
                assert short.http.request(method, path, content=body).status_code == 200
