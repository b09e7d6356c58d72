import pytest

from cluster.cli.configfile import read_config
from cluster.config import SHIPPED, Settings
from cluster.errors import RequestError

pytestmark = pytest.mark.anyio
ROUTE = "/v1/workflows/w"
BRIEF = {"brief": {"max_tokens": 3, "temperature": 0, "constants": {"sign": "!"}}}
DIAMOND = {
    "inputs": ["text"],
    "configs": BRIEF,
    "steps": {
        "end": {"prompt": "$$ {x} $each $whole", "config": "brief"},
        "words": {"function": "textwrap:wrap", "needs": "text"},
        "each": {"prompt": "$item$sign", "for_each": "words", "config": "brief"},
        "whole": {"prompt": "${text}", "config": "brief"},
    },
}
TEXT = "$sign ${end} {{ 1 + 1 }} {0} " + "word " * 20


def prompts(model, served):
    return [served.tokenizer.decode(order.prompt) for order in model.requests]


async def test_independent_steps_run_together_each_once_even_across_gateways(
    start, model, served, until
):
    first, model.allowance = start(workflows={"w": DIAMOND}), 0
    body, headers = {"inputs": {"text": TEXT}}, {"x-synchronous": "false"}
    token = (await first.http.post(ROUTE, json=body, headers=headers)).headers["x-next-token"]
    await until(lambda: model.counts["running"] == 3)
    model.allowance = 9
    await until(lambda: len(model.requests) == 4)
    await first.die()
    http, model.allowance = start(workflows={"w": DIAMOND}).http, 3

    async def result():
        response = await http.post(ROUTE, headers={"x-starting-token": token})
        return response.status_code == 200 and response.json()

    done = await until(result)
    outputs = done["outputs"]
    end = "$ {x} " + "\n".join(outputs["each"]) + " " + outputs["whole"]
    expected = [TEXT, *(f"{words}!" for words in outputs["words"]), end, end]
    assert sorted(prompts(model, served)) == sorted(expected)
    model.allowance = 99
    assert (await http.post(ROUTE, json=body)).json() == done
    assert done["usage"]["completion_tokens"] == 12


async def test_bad_inputs_and_failing_steps_name_their_cause(start, model, until):
    http = start(workflows={"w": DIAMOND}).http
    for route, inputs, status, cause in [
        ("/v1/workflows/absent", {}, 404, "no workflow"),
        (ROUTE, {}, 400, "inputs.text: is required"),
        (ROUTE, {"text": "a", "sign": "?"}, 400, "inputs.sign: is not one"),
        (ROUTE, {"text": 7}, 500, "AttributeError (in step 'words')"),
        (ROUTE, {"text": ""}, 400, "is empty (in step 'whole')"),
    ]:
        response = await http.post(route, json={"inputs": inputs})
        assert (response.status_code, cause in response.text) == (status, True), response.text
    await until(lambda: not model.counts["running"])


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ({"a": {"prompt": "$b"}, "b": {"prompt": "$a"}}, "steps.a: a cycle: a -> b -> a"),
        ({"a": {"prompt": "$txet"}}, "unknown name 'txet'; did you mean 'text'"),
        ({"a": {"prompt": "$item"}}, "unknown name 'item'"),
        ({"a": {"prompt": "$sign"}}, "unknown name 'sign'"),
        ({"a": {"prompt": "x", "config": "breif"}}, "steps.a.config: no config"),
        ({"a": {"prompt": "5 $ each"}}, r"write \$\$"),
        ({"a": {"function": "absent:f"}}, "steps.a.function: can't load"),
        ({"a": {}}, "exactly one of"),
        ({"text": {"prompt": "x"}}, "two meanings"),
    ],
)
def test_a_broken_graph_is_refused_with_the_config(steps, cause):
    with pytest.raises(RequestError, match=cause):
        Settings.parse({"workflows": {"w": DIAMOND | {"steps": steps}}})


async def test_the_shipped_example_answers_each_question_and_sums_up(start, model, served):
    example = read_config(SHIPPED / "workflows.yaml").serve.applications[0].args
    inputs = {"document": "Jars.", "questions": ["What?", "Where?"]}
    response = await start(**example).http.post("/v1/workflows/questions", json={"inputs": inputs})
    outputs = response.json()["outputs"]
    assert (len(outputs["answers"]), bool(outputs["summary"])) == (2, True)
    assert outputs["answers"][1] in prompts(model, served)[-1]
