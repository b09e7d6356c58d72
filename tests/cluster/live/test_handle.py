import pickle
import subprocess
import sys

import psutil
import pytest

from tests.servers import eventually


def test_a_result_is_a_plain_dict_that_agrees_with_http_and_with_its_stream(server):
    asked = {"tenant": "acme", "max_tokens": 30, "temperature": 0}
    result = server.handle.generate.remote("Once upon", **asked).result()
    assert type(result) is dict
    assert result["text"] == server.complete("Once upon", max_tokens=30)["text"]
    assert (len(result["token_ids"]), result["finish_reason"]) == (30, "length")
    assert (result["prompt_tokens"], result["cached_tokens"]) == (2, 0)
    pieces = list(server.handle.options(stream=True).stream.remote("Once upon", **asked))
    assert "".join(piece["text"] for piece in pieces) == result["text"]
    assert [piece["finish_reason"] for piece in pieces[-2:]] == [None, "length"]


def test_several_choices_are_all_returned(server):
    result = server.handle.generate.remote([5, 6], n=3, max_tokens=5, seed=1).result()
    assert len({choice["text"] for choice in result["choices"]}) == 3
    assert result["text"] == result["choices"][0]["text"]


def test_every_shape_of_message_passes_through(server):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "text", "text": "Add"}, {"type": "text", "text": "1"}],
        },
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    assert len(server.handle.generate.remote(messages, max_tokens=2).result()["token_ids"]) == 2


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [("Go", {"tenant": "nobody"}, "nobody"), (7, {}, "prompt"), ("Go", {"top_q": 1}, "top_q")],
)
def test_an_error_names_its_cause_and_unpickles_without_our_package(server, prompt, options, named):
    with pytest.raises(ValueError, match=named) as caught:
        server.handle.generate.remote(prompt, **options).result()
    load = "import sys, pickle; sys.modules['cluster'] = None; pickle.load(sys.stdin.buffer)"
    subprocess.run([sys.executable, "-c", load], input=pickle.dumps(caught.value.cause), check=True)


def test_cancelling_a_call_stops_the_work(server):
    response = server.handle.generate.remote("Go", ignore_eos=True)
    eventually(lambda: server.work()["running"] == 1)
    response.cancel()
    eventually(lambda: not any(server.work().values()))


def test_status_shows_each_setting_and_where_it_came_from(server):
    status = server.handle.status.remote().result()
    assert status["redis"]["connected"]
    assert psutil.Process(status["redis"]["pid"]).name() in ("redis-server", "valkey-server")
    settings = status["pools"]["shared"]["replicas"][0]["settings"]
    assert settings["kv_blocks"] == {"value": 400, "from": "config"}
    assert settings["block_size"] == {"value": 16, "from": "default"}
    assert settings["max_model_len"] == {"value": 8192, "from": "auto"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads a process's memory map")
def test_only_an_engines_process_loads_torch(server):
    server.handle.generate.remote([{"role": "user", "content": "Hi"}], max_tokens=1).result()

    def has_torch(process):
        return any("libtorch" in m.path for m in psutil.Process(process["pid"]).memory_maps())

    assert has_torch({"pid": (replica := server.replicas()[0])["engine_pid"]})
    assert not has_torch(replica)
    assert not has_torch(server.status()["gateways"][0])


def test_an_error_carries_its_status_code_and_retry_after(server, new_tenant):
    def raised(kind, wait):
        with pytest.raises(kind) as caught:
            wait()
        return caught.value.status, caught.value.code, caught.value.retry_after

    handle, streams = server.handle, server.handle.options(stream=True)
    slow, poor = new_tenant(requests_per_minute=1), new_tenant(budget_per_month=0)
    with server.redis() as redis:  # a debt, which isn't repaid during the test
        redis.hincrbyfloat(f"warmfront:rates:1:{{{slow}}}", "requests", 10)
    status, code, wait = raised(RuntimeError, handle.generate.remote("Go", slow).result)
    assert (status, code, wait > 1) == (429, "rate_limit_exceeded", True)
    stream = streams.stream.remote("Go", tenant=poor)
    assert raised(RuntimeError, lambda: list(stream)) == (429, "insufficient_quota", None)

    waiting = handle.submit.remote("Go", tenant=poor).result()
    result = handle.result.remote(waiting, poor, timeout=0.01)
    assert raised(TimeoutError, result.result) == (408, "timeout", None)
    result = handle.result.remote(handle.submit.remote([5] * 9000).result())
    assert raised(ValueError, result.result) == (400, "context_length_exceeded", None)


def test_disabling_a_tenant_ends_its_stream_and_its_job(server, tenant):
    endless = {"tenant": tenant, "ignore_eos": True, "max_tokens": 2000}
    with server.flag("slow"):
        stream = server.handle.options(stream=True).stream.remote("Go", **endless)
        next(stream)
        server.handle.submit.remote("On", **endless).result()
        eventually(lambda: server.work()["running"] == 2)
        server.http.patch(f"/admin/tenants/{tenant}", json={"enabled": False})
        with pytest.raises(PermissionError) as caught:
            list(stream)
        assert (caught.value.status, caught.value.code) == (403, "tenant_disabled")
        eventually(lambda: not any(server.work().values()))
