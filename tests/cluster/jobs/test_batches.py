import asyncio
import json
import random
import threading
import tracemalloc
from itertools import groupby

import openai
import pytest
from openai.types import Batch

from actors.protocol import FLEX
from cluster.errors import RequestError
from cluster.jobs import batch_input, batch_run
from cluster.jobs.batch_input import index_lines

pytestmark = pytest.mark.anyio
ROUTE = "/v1/completions"


def line(id, prompt="Once", url=ROUTE, **body):
    body = {"prompt": prompt, "max_tokens": 3, "temperature": 0} | body
    return json.dumps({"custom_id": str(id), "method": "POST", "url": url, "body": body})


async def begin(client, content, endpoint=ROUTE):
    content = content if isinstance(content, bytes) else "\n".join(content).encode()
    file = await client.files.create(file=("in.jsonl", content), purpose="batch")
    asked = {"input_file_id": file.id, "endpoint": endpoint, "completion_window": "24h"}
    return await client.batches.create(**asked)


@pytest.fixture
def end(until):
    """The batch, its output and its errors."""

    async def wait(client, batch):
        async def ended():
            now = Batch.model_validate((await client.batches.retrieve(batch.id)).model_dump())
            return now.status not in ("validating", "in_progress", "cancelling") and now

        done, files = await until(ended), []
        for id in done.output_file_id, done.error_file_id:
            text = (await client.files.content(id)).text if id else ""
            files.append(list(map(json.loads, text.splitlines())))
        return done, *files

    return wait


def answers(output):
    return sorted((o["custom_id"], o["response"]["body"]["choices"][0]["text"]) for o in output)


async def test_bad_lines_are_reported_by_number_and_the_others_run_at_flex(start, model, end):
    lines = [line(0), "", "{oops", line(0), line(4, max_tokens=-1), line(5, url="/v1/other")]
    lines += ["[]", line(7, stream=True), '{"custom_id": "8"}', line(9, service_tier="priority")]
    client = start().openai()
    content = "\n".join(lines).encode() + b'\n{"custom_id": "\xff"}\n' + b"[" * 10**5
    batch, output, errors = await end(client, await begin(client, content))
    assert batch.request_counts.model_dump() == {"total": 11, "completed": 2, "failed": 9}
    assert (batch.status, [id for id, _ in answers(output)]) == ("completed", ["0", "9"])
    causes = {error["error"]["line"]: error["error"]["message"] for error in errors}
    expected = {3: "JSON", 4: "line 1 too", 5: "max_tokens", 6: "url", 7: "object", 8: "stream"}
    for number, cause in (expected | {9: "body", 11: "UTF-8", 12: "levels deep"}).items():
        assert causes[number].startswith(f"line {number}: ")
        assert cause in causes[number]
    assert [error.line for error in batch.errors.data] == sorted(causes)
    assert ({order.service_tier for order in model.requests}, batch.usage.output_tokens) == (
        {FLEX},
        6,
    )


async def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(start, end):
    client, lines = start().openai(), [line(n, f"é {n}") for n in range(3)]
    saved = ("\ufeff" + "\r\n \r\n".join(lines) + "\r\n\r\n").encode()
    clean, other = [await end(client, await begin(client, each)) for each in (lines, saved)]
    assert (answers(clean[1]), clean[0].request_counts) == (
        answers(other[1]),
        other[0].request_counts,
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\n", "no lines"), (line(0).encode("utf-16"), "save the file as UTF-8")],
)
async def test_a_file_with_nothing_to_run_fails_with_the_cause(start, end, content, cause):
    client = start().openai()
    batch, *_ = await end(client, await begin(client, content))
    assert (batch.status, cause in batch.errors.data[0].message) == ("failed", True)


@pytest.mark.parametrize(
    ("endpoint", "body"),
    [
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
        ),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}),
    ],
)
async def test_chats_and_responses_run_too(start, end, endpoint, body):
    client, request = start().openai(), {"custom_id": "a", "url": endpoint, "body": body}
    batch, (result,), _ = await end(client, await begin(client, [json.dumps(request)], endpoint))
    assert (result["response"]["status_code"], batch.usage.output_tokens) == (200, 2)


async def test_another_gateway_resumes_without_the_input_file_and_repeats_no_line(
    start, model, end, until, tmp_path
):
    first, lines = start(jobs={"concurrency": 4}), [line(n, f"Line {n}") for n in range(30)]
    _, expected, _ = await end(first.openai(), await begin(first.openai(), lines))
    model.allowance, client = 36, first.openai()
    batch = await begin(client, lines)

    async def counted():
        return (await client.batches.retrieve(batch.id)).request_counts.completed >= 9

    await until(counted)
    await client.files.delete(batch.input_file_id)
    await first.die()
    written = next(tmp_path.glob(f"files/*/{batch.id}/output"))
    left = 30 - written.read_text().count("\n")
    with written.open("a") as output:
        output.write('{"id": "cut sh')
    model.allowance, client = left * 3, start().openai()
    batch, output, _ = await end(client, batch)
    assert (answers(output), batch.usage.output_tokens) == (answers(expected), 90)
    await until(lambda: not list(tmp_path.glob("files/*/batch_*")))


async def test_cancelling_keeps_what_is_done_whether_it_runs_or_waits(start, model, end, until):
    client, model.allowance = start(jobs={"concurrency": 1}).openai(), 6
    running, waiting = [await begin(client, list(map(line, range(9)))) for _ in range(2)]
    await until(lambda: len(model.requests) == 3)
    assert (await client.batches.cancel(waiting.id)).status == "cancelled"
    assert (await client.batches.cancel(running.id)).status in ("cancelling", "cancelled")
    batch, output, _ = await end(client, running)
    assert (batch.status, len(output), model.counts["running"]) == ("cancelled", 2, 0)
    listed = [each.id async for each in client.batches.list(limit=1)]
    assert sorted(listed) == sorted([running.id, waiting.id])


async def test_a_batch_that_fails_keeps_what_is_done(start, model, end, until):
    gateway, model.allowance = start(jobs={"concurrency": 1}), 6
    batch = await begin(gateway.openai(), list(map(line, range(9))))
    await until(lambda: len(model.requests) == 3)
    await gateway.die()
    batch, output, _ = await end(start(jobs={"max_tries": 1}).openai(), batch)
    assert (batch.status, len(output), "died" in batch.errors.data[0].message) == (
        "failed",
        2,
        True,
    )


async def test_a_batch_and_jobs_together_leave_half_of_max_concurrent(start, model, until):
    gateway, model.allowance = start(tenants={"default": {"max_concurrent": 4}}), 0
    await begin(gateway.openai(), list(map(line, range(9))))
    for _ in range(3):
        await gateway.openai().responses.create(input="Hi", background=True)
    await until(lambda: sum(map(len, gateway.jobs.worker._running.values())) == 3)
    await asyncio.sleep(0.3)
    assert model.counts["running"] == 2


async def test_a_stalled_batch_leaves_places_for_other_jobs(start, model, until):
    client, model.allowance = start(jobs={"concurrency": 4}).openai(), 0
    await begin(client, list(map(line, range(9))))
    await until(lambda: model.counts["running"] >= 3)
    await client.responses.create(input="Hi", background=True)
    await until(lambda: model.counts["running"] == 4)
    assert [order.service_tier == FLEX for order in model.requests] == [True, True, True, False]


async def test_a_successor_clears_the_folder_of_a_batch_that_had_ended(start, until, tmp_path):
    first, ended = start(), asyncio.Event()
    first.jobs.tidy = lambda _: ended.set() or asyncio.Future()
    await begin(first.openai(), [line(0)])
    await ended.wait()
    await first.die()
    assert list(tmp_path.glob("files/*/batch_*"))
    start()
    await until(lambda: not list(tmp_path.glob("files/*/batch_*")))


async def test_an_idempotency_key_gives_the_first_batch(start, model, end):
    client = start().openai().with_options(default_headers={"idempotency-key": "once"})
    first, second = [await begin(client, [line(n)]) for n in range(2)]
    _, output, _ = await end(client, second)
    assert (first.id, [id for id, _ in answers(output)], len(model.requests)) == (
        second.id,
        ["0"],
        1,
    )


async def test_lines_left_at_the_end_of_the_window_are_errors(start, model, end, monkeypatch):
    monkeypatch.setattr("cluster.api.routes.batches.DEADLINE_SECONDS", 0)
    client, model.allowance = start().openai(), 0
    batch, _, errors = await end(client, await begin(client, [line(0)]))
    assert (batch.status, errors[0]["error"]["code"]) == ("expired", "batch_expired")


async def test_files_are_their_tenants_own_within_a_quota_until_they_expire(
    start, end, tmp_path, monkeypatch
):
    gateway = start(tenants={"default": {"max_file_bytes": 200}, "other": {}})
    files, other = gateway.openai().files, gateway.openai("other")
    made = [await files.create(file=(f"../{n}", b"x" * 100), purpose="batch") for n in range(2)]
    assert [file async for file in files.list(limit=1)] == made[::-1]
    assert (await files.retrieve(made[0].id)).bytes == 100
    with pytest.raises(openai.RateLimitError, match="max_file_bytes"):
        await files.create(file=b"x", purpose="batch")
    with pytest.raises(openai.BadRequestError, match="purpose"):
        await files.create(file=b"x", purpose="fine-tune")
    asked = {"input_file_id": made[0].id, "endpoint": ROUTE, "completion_window": "24h"}
    for call in (
        other.files.content(made[0].id),
        other.files.delete(made[0].id),
        other.batches.create(**asked),
    ):
        with pytest.raises(openai.NotFoundError):
            await call
    await files.delete(made[0].id)
    brief = {"anchor": "created_at", "seconds": 3600}
    for _ in range(2):  # The second has room once the first has expired, swept or not.
        short = await files.create(file=b"x" * 100, purpose="batch", expires_after=brief)
        monkeypatch.setattr("cluster.jobs.files.time.time", lambda at=short.expires_at: at)
    gateway.jobs.files.sweep()
    assert {path.stem for path in tmp_path.glob("files/*/file-*")} == {made[1].id}


@pytest.mark.parametrize("spell", [lambda ids: ids, lambda ids: " ".join(map(str, ids))])
def test_lines_with_a_common_prefix_come_together_at_every_depth(spell, tmp_path):
    rng = random.Random(0)
    names = [(a, b, c) for a in range(4) for b in range(3) for c in range(3)]
    rng.shuffle(names)
    lines = [
        line(n, spell([t for part in name for t in [part] * 99])) for n, name in enumerate(names)
    ]
    (path := tmp_path / "in").write_text("\n".join(lines))
    ordered = [names[int(each.custom_id)] for each in index_lines(path, ROUTE, 100)]
    assert [len(list(groupby(ordered, lambda name: name[:n]))) for n in (1, 2)] == [4, 12]  # noqa: B023


def test_a_large_file_is_indexed_in_a_fraction_of_its_size_and_limits_hold(tmp_path, monkeypatch):
    (path := tmp_path / "in").write_text("\n".join(line(n, str(n) * 10_000) for n in range(300)))
    tracemalloc.start()
    assert len(index_lines(path, ROUTE, 100)) == 300
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5
    assert all("more than 3 strings" in each.problem for each in index_lines(path, ROUTE, 3))
    monkeypatch.setattr(batch_input, "MAX_LINE_BYTES", 25_000)
    assert (
        sum("longer than" in (each.problem or "") for each in index_lines(path, ROUTE, 100)) == 200
    )
    monkeypatch.setattr(batch_input, "MAX_LINES", 299)
    with pytest.raises(RequestError, match="299 lines"):
        index_lines(path, ROUTE, 100)


async def test_a_damaged_file_is_named_and_hides_no_other(start, tmp_path):
    gateway = start()
    files = gateway.openai().files
    bad, good = [await files.create(file=("a.jsonl", b"{}"), purpose="batch") for _ in range(2)]
    next(tmp_path.glob(f"files/*/{bad.id}.json")).write_text("")
    gateway.jobs.files.sweep()
    assert [file.id async for file in files.list()] == [good.id]
    with pytest.raises(openai.InternalServerError, match=f"{bad.id}.json in state_dir is damaged"):
        await files.retrieve(bad.id)


async def test_a_batch_reads_and_writes_its_files_off_the_event_loop(start, until, monkeypatch):
    threads = []

    def noting(work):
        return lambda *args: (threads.append(threading.current_thread()), work(*args))[1]

    monkeypatch.setattr(batch_run, "body_of", noting(batch_run.body_of))
    monkeypatch.setattr(batch_run.Results, "add", noting(batch_run.Results.add))
    client, line = start().openai(), b'{"custom_id": "a", "body": {"prompt": "Once"}}'
    file = await client.files.create(file=line, purpose="batch")
    asked = {"endpoint": "/v1/completions", "completion_window": "24h"}
    await client.batches.create(input_file_id=file.id, **asked)
    await until(lambda: len(threads) == 2)
    assert threading.current_thread() not in threads
