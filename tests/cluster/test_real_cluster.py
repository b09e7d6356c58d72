"""`configs/app.yaml`, as a wheel serves it: the real model on two replicas, with no keys."""

import os
import random
import re
import shutil
import site
import subprocess
import sys
import venv

import psutil
import pytest

from tests.servers import ROOT, Server, eventually, free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "river stone market winter garden letter engine harbor forest silver window bridge".split()  # noqa: SIM905


def install_wheel(folder):
    """Our wheel alone in a new environment, which borrows only the dependencies from this one."""
    source, home = folder / "source", folder / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    subprocess.run(build, check=True, capture_output=True)
    venv.create(home, symlinks=True)
    next(home.glob("lib/*/site-packages")).joinpath("deps.pth").write_text(
        site.getsitepackages()[0]
    )
    pip = [sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install", "-I"]
    subprocess.run([*pip, "--no-deps", "--no-index", *source.glob("dist/*.whl")], check=True)
    shutil.rmtree(source)
    return home / "bin" / "warmfront"


@pytest.fixture(scope="module")
def server(tmp_path_factory, real_model):
    warmfront, port = install_wheel(tmp_path_factory.mktemp("wheel")), free_port()
    command = [warmfront, "serve", "--no-ray-dashboard", f"--port={port}"]
    env = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    with Server(command, tmp_path_factory.mktemp("real"), port, env=env) as server:
        yield server


def test_a_wheel_serves_from_an_empty_folder_and_prints_a_call_that_works(server):
    lines = eventually(lambda: [x for x in server.log.read_text().splitlines() if " curl " in x])
    assert b'"finish_reason"' in subprocess.check_output(lines[0], shell=True)


def through_openai(server, messages, tenant):
    raw = server.openai(tenant).chat.completions.with_raw_response.create(
        model=MODEL, messages=messages, max_tokens=4, temperature=0
    )
    chat = raw.parse()
    return {
        "text": chat.choices[0].message.content,
        "prompt_tokens": chat.usage.prompt_tokens,
        "cached_tokens": chat.usage.prompt_tokens_details.cached_tokens,
        "replica": raw.headers["x-replica"],
    }


def through_handle(server, messages, tenant):
    asked = {"tenant": tenant, "max_tokens": 4, "temperature": 0}
    return server.handle.generate.remote(messages, **asked).result()


@pytest.mark.parametrize("ask", [through_openai, through_handle])
def test_follow_ups_go_to_the_replica_that_holds_their_document(server, ask):
    words = random.Random(ask.__name__)
    chats = [[{"role": "user", "content": " ".join(words.choices(WORDS, k=400))}] for _ in range(4)]
    answers = {n: ask(server, chat, "acme") for n, chat in enumerate(chats)}
    assert len({answer["replica"] for answer in answers.values()}) == 2
    follow_ups = []
    for question in "Which word came first?", "And which came last?":
        for n in words.sample(range(4), 4):
            chats[n].append({"role": "assistant", "content": answers[n]["text"]})
            chats[n].append({"role": "user", "content": question})
            answers[n] = ask(server, chats[n], "acme")
            follow_ups.append(answers[n])
    share = sum(a["cached_tokens"] for a in follow_ups) / sum(
        a["prompt_tokens"] for a in follow_ups
    )
    print(f"{share:.1%} of follow-up tokens were cached")
    assert share >= 0.9
    server.http.put(f"/admin/tenants/{ask.__name__}").raise_for_status()
    assert ask(server, chats[0], ask.__name__)["cached_tokens"] == 0


def test_the_model_answers_and_stops_by_itself(server):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chat = server.openai().chat.completions.create(model=MODEL, messages=messages, temperature=0)
    assert "Paris" in chat.choices[0].message.content
    assert chat.choices[0].finish_reason == "stop"


def run_example(server, name, folder):
    (address,) = re.findall(r"Ray address, for a handle, is (\S+)", server.log.read_text())
    env, example = os.environ | {"RAY_ADDRESS": address}, [sys.executable, ROOT / "examples" / name]
    return subprocess.check_output(example, env=env, cwd=folder, text=True)


def test_ray_data_gets_an_answer_for_each_row(server, tmp_path):
    cached = re.findall(
        r"row \d+\? \((\d+) tokens cached\) \S", run_example(server, "ray_data.py", tmp_path)
    )
    assert (len(cached), sum(int(each) > 200 for each in cached) >= 14) == (16, True)


def test_the_example_runs_as_its_own_process(server, tmp_path):
    printed = run_example(server, "handle.py", tmp_path)
    cold, warm = map(int, re.findall(r"(\d+) of \d+ cached", printed))
    assert (cold, warm > 200) == (0, True)
    assert "Shared replicas: 2" in printed


def test_a_replica_stays_under_1_2_gb_beside_its_pages(server):
    for replica in server.replicas():
        blocks, cache = replica["blocks"], replica["settings"]["kv_cache"]["value"]
        touched = cache * (blocks["cached"] + blocks["held"]) / blocks["total"]
        beside = psutil.Process(replica["engine_pid"]).memory_info().rss - touched
        print(f"{beside / 1e9:.2f} GB beside the pages")
        assert beside < 1.2e9


def test_a_forwarded_call_is_refused_without_keys(server):
    assert (
        server.http.get("/v1/models", headers={"x-forwarded-for": "127.0.0.1"}).status_code == 403
    )
