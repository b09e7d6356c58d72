import json
import re
import shutil
import ssl
import subprocess

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.cluster import free_port
from tests.cluster.live.test_operations import samples
from tests.pooling import save_tiny_pooling
from tests.servers import ROOT, eventually

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
NGINX = shutil.which("nginx")
MARKUP = '<img src=x onerror="document.title=1">'
JAPANESE = "これは日本語の文章です。" * 3 + "今日は{}曜日です。よろしくお願いします。"


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(server, browser):
    """Its clock runs, and can be put forward. An error in a script fails the test."""
    page, errors = browser.new_page(ignore_https_errors=True), []
    page.on("pageerror", lambda error: errors.append(error))
    page.clock.install()
    yield page
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    assert not errors


def give_key(page, key):
    page.get_by_label("Admin key").fill(key)
    page.get_by_role("button", name="Open").click()


def log_in(page, url):
    page.goto(f"{url}/dashboard")
    give_key(page, "admin-secret")
    expect(page.locator("#pools code")).to_have_count(2)


def answer_with(page, route, answer):
    """The test may change `answer` afterwards."""
    page.route(f"**/admin/{route}", lambda call: call.fulfill(json=answer))
    return answer


def skip_wait(page):
    page.clock.fast_forward(2000)


def part(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title))


def cells(page, table, name):
    return page.locator(f'#{table} tr[data-key="{name}"] td')


def scale(page, label, replicas):
    page.get_by_label(label, exact=True).fill(str(replicas))
    page.keyboard.press("Enter")


def send(page, tenant, prompt):
    page.locator("#tenant").select_option(tenant)
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()


def divergence(server, tenant, prompt):
    asked = {"json": {"prompt": prompt}, "headers": {"x-tenant": tenant}}
    return server.http.post("/v1/cache/explain", **asked).json()["divergence"]


def cache(server, tenant, prompt):
    server.complete(prompt, tenant)
    eventually(lambda: divergence(server, tenant, prompt) is None)


@pytest.fixture
def add_model(server, tmp_path):
    names = []

    def add(name, task, replicas):
        folder = str(save_tiny_pooling(tmp_path / task, task=task))
        fields = {"name": name, "model": folder, "replicas": replicas}
        server.http.post("/admin/models", json=fields).raise_for_status()
        names.append(name)

    yield add
    for name in names:
        server.http.delete(f"/admin/models/{name}").raise_for_status()


def test_only_the_admin_key_opens_the_page(server, page):
    page.goto(f"{server.url}/dashboard")
    expect(page.get_by_label("Admin key")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_text("")
    for key in "acme-secret", "“admin-secret”", "metrics-secret", "wrong":
        give_key(page, key)
        expect(page.get_by_role("alert")).to_contain_text("That is not the admin key.")
        expect(page.get_by_label("Admin key")).to_be_visible()
        expect(page.locator("main")).to_be_hidden()
    give_key(page, "admin-secret")
    page.reload()
    for replica in server.replicas():
        expect(page.locator("#pools")).to_contain_text(replica["id"])
    expect(page.get_by_role("alert")).to_have_text("")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda call: None, "doesn't answer"),
        (lambda call: call.abort(), "can't be reached"),
        (lambda call: call.fulfill(body="<p>A proxy's own page"), "200 without JSON"),
    ],
    ids=["silent", "stopped", "replaced"],
)
def test_without_the_server_figures_are_dimmed_with_their_age_in_view(server, page, fault, reason):
    page.set_viewport_size({"width": 1000, "height": 300})
    log_in(page, server.url)
    page.get_by_label("Prompt").scroll_into_view_if_needed()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    page.route("**/admin/**", fault)
    page.clock.fast_forward(7000)
    expect(page.locator("section.old")).to_have_count(6)
    expect(page.locator("#hits")).to_have_css("opacity", "0.4")
    page.clock.resume()
    expect(page.get_by_role("alert")).to_contain_text(reason)
    expect(page.get_by_role("alert")).to_be_in_viewport()
    page.clock.fast_forward(600_000)
    expect(page.locator("#age")).to_have_text(re.compile(r"1\d min old"))
    expect(page.locator("#age")).to_be_in_viewport()

    page.unroute("**/admin/**")
    page.clock.fast_forward(20_000)
    expect(page.locator(".old")).to_have_count(0)
    expect(page.get_by_role("alert")).to_have_text("")


@pytest.mark.parametrize("fault", ["frozen", "refuses writes"])
def test_what_comes_from_redis_is_marked_as_old_while_the_pools_go_on(server, page, fault):
    status = answer_with(page, "status", server.status())
    log_in(page, server.url)
    expect(page.locator("#hits svg")).to_be_visible()
    expect(cells(page, "tenants", "acme").nth(7)).to_have_text(re.compile(r"\d"))
    if fault == "frozen":
        page.route(re.compile("/admin/(history|latency)"), lambda call: None)
    else:
        status["redis"] |= {"writable": False, "reason": "Redis refuses writes: OOM"}
        skip_wait(page)
        expect(page.locator("#summary")).to_contain_text("Redis: refuses writes")
    status["pools"]["shared"]["target"] = 7
    page.clock.fast_forward(60_000)
    expect(page.locator("#pools")).to_contain_text("2 of 7 ready")
    for title in "Prompt tokens", "Time to first token", "Requests", "Tenants":
        expect(part(page, title).locator(".age")).to_have_text(re.compile(r"\d+ (s|min) old"))
    expect(page.locator("#hits")).not_to_contain_text("now")
    expect(part(page, "Pools").locator(".age")).to_have_text("")


def test_a_refresh_keeps_the_focus_the_typing_and_a_selection(server, page):
    status = answer_with(page, "status", server.status())
    tenants = answer_with(page, "tenants", server.http.get("/admin/tenants").json())
    log_in(page, server.url)
    field = page.get_by_label("Replicas of acme")
    field.fill("1-")
    tenants["tenants"]["a-newcomer"] = tenants["tenants"]["default"]
    tenants["tenants"]["acme"] |= {"weight": 77, "replicas": 5}
    tenants["tenants"]["default"]["replicas"] = 6
    skip_wait(page)
    expect(cells(page, "tenants", "acme").nth(1)).to_have_text("77")
    expect(page.get_by_label("Replicas of default")).to_have_value("6")
    expect(field).to_be_focused()
    expect(field).to_have_value("1-")
    expect(page.get_by_text("now 5")).to_be_visible()
    field.press("Escape")
    expect(field).to_have_value("5")
    expect(page.get_by_text("now 5")).to_be_hidden()

    replicas = status["pools"]["shared"]["replicas"]
    chosen = max(replicas, key=lambda replica: replica["id"])
    page.get_by_text(chosen["id"]).select_text()
    replicas[:] = [chosen | {"waiting": 4321}]
    skip_wait(page)
    expect(page.locator("#pools")).to_contain_text("4321")
    expect(page.locator("#pools")).to_contain_text("1 of its replicas didn't answer")
    assert page.evaluate("String(getSelection())") == chosen["id"]


def test_a_range_is_edited_and_is_replaced_only_with_a_word(server, new_tenant, page):
    tenant = new_tenant(replicas={"max": 1, "target_ttft": 9})
    label, notice = f"Replicas of {tenant}", page.locator("#scaled")

    def replicas():
        return server.http.get(f"/admin/tenants/{tenant}").json()["replicas"]

    log_in(page, server.url)
    expect(page.get_by_label(label, exact=True)).to_have_value("0-1")
    scale(page, label, "many")
    expect(notice).to_contain_text("a range like 1-4")
    scale(page, label, "0-2")
    expect(notice).to_contain_text("autoscales in the range 0-2")
    assert (replicas()["max"], replicas()["target_ttft"]) == (2, 9)
    scale(page, label, 0)
    expect(notice).to_contain_text("is now 0. It no longer autoscales: its range was 0-2.")
    assert replicas() == 0


def test_a_finished_scale_leaves_the_focus_alone_and_its_notice_clears(server, page):
    held = []
    page.route("**/admin/pools/*", lambda call: held.append(call))
    log_in(page, server.url)
    with page.expect_request("**/admin/pools/*"):
        scale(page, "Replicas of acme", 3)
    page.get_by_label("Prompt").fill("Typing")
    eventually(lambda: page.title() and held)[0].fulfill(json={"target": 3, "reason": None})
    expect(page.locator("#scaled")).to_contain_text("acme is now 3")
    expect(page.get_by_label("Prompt")).to_be_focused()
    page.clock.fast_forward(15_000)
    assert page.locator("#scaled").inner_text() == ""


def test_a_prefill_replica_that_is_not_ready_is_shown_with_the_reason(server, page):
    status = answer_with(page, "status", server.status())
    status["pools"]["shared"]["prefill"] |= {"target": 1, "reason": MARKUP}
    log_in(page, server.url)
    expect(page.locator("#pools")).to_contain_text(f"prefill: 0 of 1 readyPrefill: {MARKUP}")


def test_a_tenants_cost_latency_and_errors_are_shown_and_charted(server, new_tenant, page):
    tenant = new_tenant(budget_per_month=20)
    for _ in range(2):
        server.complete([*range(100, 133)], tenant, ignore_eos=True)
    bad = server.http.post("/v1/completions", json={"prompt": ""}, headers={"x-tenant": tenant})
    assert bad.status_code == 400
    log_in(page, server.url)
    times = re.compile(r"[\d.]+ m?s / [\d.]+ m?s")
    month = "2", re.compile(r"\d+%"), re.compile(r"0\.0000\d+ of 20\.00")
    expect(cells(page, "tenants", tenant)).to_have_text(
        [tenant, "1", *month, times, times, "1", re.compile("Scale")]
    )
    expect(cells(page, "models", "tiny")).to_have_text(
        ["tiny", "generate", "2 of 2", re.compile("^[1-9]"), re.compile("[1-9]")]
    )
    page.get_by_label("Chart tenant").select_option(tenant)
    expect(page.locator("#traffic .figure")).to_have_text(
        ["3 in all", "0 429 or 5xx", "1 other 4xx"]
    )

    page.route("**/admin/history?*", lambda call: None)
    page.get_by_label("Chart tenant").select_option("acme")
    assert page.locator("#traffic").inner_text() == ""  # rather than the last tenant's


def test_the_headline_figures_cover_five_minutes_and_say_so(server, page):
    history = answer_with(page, "history?*", server.http.get("/admin/history").json())
    history["recent"] |= {"prompt_tokens": 1000, "cached_tokens": 370}
    history["recent"] |= {"first_token_p50": 0.25, "first_token_p90": 1.5}
    log_in(page, server.url)
    expect(page.locator("#hits")).to_contain_text("37% in the last 5 minutes")
    expect(page.locator("#latency .figure")).to_have_text(["250 ms median", "1.5 s p90"])


def test_a_long_name_pushes_no_column_out(server, page):
    tenants = answer_with(page, "tenants", server.http.get("/admin/tenants").json())
    tenants["tenants"]["w" * 63] = tenants["tenants"]["acme"]
    log_in(page, server.url)
    expect(page.get_by_title("w" * 63)).to_be_visible()
    overflows = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert page.locator("html, section").evaluate_all(overflows) == 0


def test_the_prompt_box_shows_where_a_prompt_differs_as_text(server, tenant, page):
    log_in(page, server.url)
    cache(server, tenant, "Go on. " * 12 + f"One{MARKUP}")
    send(page, tenant, "Go on. " * 12 + f"Two{MARKUP}")
    expect(page.locator("#answer")).to_contain_text("with 32 of")
    assert page.locator("#answer b").first.inner_text() in {r["id"] for r in server.replicas()}
    expect(page.locator("#answer mark").last).to_contain_text("Two<img src=x")
    assert (page.locator("img").count(), page.title()) == (0, "Warmfront")

    cache(server, tenant, JAPANESE.format("月"))
    send(page, tenant, JAPANESE.format("木"))
    expect(page.locator("#answer mark")).to_have_text([re.compile("^月曜"), re.compile("^木曜")])


def test_explain_quotes_whole_characters(server, tenant):
    cache(server, tenant, JAPANESE.format("月"))  # The two share their first two bytes.
    printed = server.command("explain", "--tenant", tenant, JAPANESE.format("木")).stdout
    earlier, this, _ = printed.splitlines()[-3:]
    assert "今日は月曜" in earlier
    assert "今日は木曜" in this
    assert "\N{REPLACEMENT CHARACTER}" not in printed


def test_explain_says_when_a_tenant_caches_nothing(server, new_tenant):
    tenant = new_tenant(max_cache_share=0)
    assert divergence(server, tenant, "A")["cause"] == "cache_off"
    assert "caches nothing" in server.command("explain", "--tenant", tenant, "A").stdout


def test_a_double_click_sends_once_and_cache_false_is_the_cause(server, new_tenant, page):
    tenant, sent = new_tenant(cache=False), []
    page.on("request", lambda call: call.method == "POST" and sent.append(call.url))
    log_in(page, server.url)
    page.locator("#tenant").select_option(tenant)
    page.get_by_label("Prompt").fill("Go on. " * 12)
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator("#answer")).to_contain_text("caches nothing: it has cache: false")
    assert sent == [f"{server.url}/v1/cache/explain", f"{server.url}/v1/completions"]


def test_the_prompt_box_says_when_its_tenant_is_deleted(server, tenant, page):
    log_in(page, server.url)
    page.locator("#tenant").select_option(tenant)
    server.http.delete(f"/admin/tenants/{tenant}").raise_for_status()
    skip_wait(page)
    expect(page.locator("#gone")).to_contain_text(f"{tenant} has been deleted")
    expect(page.locator("#tenant")).to_have_value(tenant)
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    page.locator("#tenant").select_option("acme")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    expect(page.locator("#gone")).to_have_text("")


def test_the_page_shows_and_scales_another_models_pools(server, add_model, new_tenant, page):
    add_model("org/embed", "embed", {"max": 1})
    tenant = new_tenant(
        allowed_models=["org/embed"], models={"org/embed": {"replicas": {"max": 1}}}
    )
    log_in(page, server.url)
    expect(page.locator("#models .name")).to_have_text(["org/embed", "tiny"])
    page.get_by_label("Show model").select_option("org/embed")
    expect(page.locator("#pools")).not_to_contain_text("tiny")
    scale(page, "Size of org/embed/shared", 0)
    expect(page.locator("#resized")).to_contain_text("org/embed/shared is now 0")
    assert server.http.get("/admin/models/org/embed").json()["replicas"] == 0

    page.get_by_label("Own replicas of").select_option("org/embed")
    scale(page, f"Replicas of org/embed/{tenant}", 0)
    expect(page.locator("#scaled")).to_contain_text(f"org/embed/{tenant} is now 0")
    terms = server.http.get(f"/admin/tenants/{tenant}").json()
    assert terms["models"]["org/embed"]["replicas"] == 0

    expect(page.locator("#model option")).to_have_text(["org/alias", "org/embed", "tiny"])
    expect(page.locator("#model")).to_have_value("tiny")
    page.locator("#tenant").select_option(tenant)
    expect(page.locator("#model option")).to_have_text(["org/embed"])


@pytest.fixture
def nginx(server, tmp_path):
    """The manual's config, on a port of its own. Yields its URL."""
    if not NGINX:
        pytest.skip("needs nginx on PATH")
    port = free_port()
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -out warmfront.crt"
    certify += " -keyout warmfront.key -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(certify.split(), cwd=tmp_path, check=True, capture_output=True)
    site = re.search("```nginx(.*?)```", (ROOT / "docs/dashboard.md").read_text(), re.S)[1]
    site = site.replace("http://127.0.0.1:8000", server.url).replace("/etc/nginx", str(tmp_path))
    site = site.replace("listen 443", f"listen 127.0.0.1:{port}")
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    folders = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    buffers = "proxy_buffer_size 4m; proxy_buffers 4 4m;"  # A buffered stream would never fill one.
    (config := tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}"
        f"http {{ access_log off; {folders} {buffers} {site} }}"
    )
    process = psutil.Popen([NGINX, "-p", tmp_path, "-c", config, "-e", "stderr"])
    try:
        eventually(lambda: process.poll() is not None or process.net_connections())
        yield f"https://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait()


def test_the_page_works_behind_nginx_and_loads_nothing_from_elsewhere(nginx, page):
    fetched = set()
    page.on("request", lambda call: fetched.add(call.url))
    log_in(page, nginx)
    send(page, "default", "Go on.")
    expect(page.locator("#answer")).to_contain_text(re.compile(r"Replica \w{8} answered"))
    expect(page.get_by_role("alert")).to_have_text("")
    assert {url[: len(nginx)] for url in fetched} == {nginx}


def test_a_stream_passes_nginx_as_it_is_made_and_ends_with_its_client(server, nginx, tmp_path):
    trust = ssl.create_default_context(cafile=tmp_path / "warmfront.crt")
    body = {"prompt": "Go on.", "temperature": 0, "ignore_eos": True, "stream": True}
    with httpx.Client(
        base_url=nginx, verify=trust, headers=server.http.headers, timeout=60
    ) as http:
        whole = http.post("/v1/completions", json=body | {"max_tokens": 4}).text
        *events, last = re.findall("^data: (.*)", whole, re.M)
        text = "".join(json.loads(event)["choices"][0]["text"] for event in events)
        assert (text, last) == (server.complete("Go on.", ignore_eos=True)["text"], "[DONE]")

        with server.flag("slow"):  # so that it would last for half an hour
            with http.stream("POST", "/v1/completions", json=body | {"max_tokens": 4000}) as stream:
                lines = stream.iter_lines()
                assert next(lines).startswith("data: {")
                eventually(lambda: server.work()["running"] == 1)
            eventually(lambda: server.work()["running"] == 0)


@pytest.mark.long
def test_the_prompt_box_embeds_and_reranks_and_both_are_counted(server, add_model, tenant, page):
    add_model("embedder", "embed", {"max": 1})  # so that its task is unknown at first
    add_model("reranker", "rerank", 0)
    log_in(page, server.url)
    page.get_by_label("Own replicas of").select_option("reranker")
    scale(page, f"Replicas of reranker/{tenant}", 1)
    page.locator("#tenant").select_option(tenant)
    page.get_by_label("Prompt").fill(f"A query\nOne\n{MARKUP}")
    for model, shown in ("embedder", "dimensions"), ("reranker", MARKUP):
        page.locator("#model").select_option(model)
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answer")).to_contain_text(shown, timeout=120_000)
    assert page.locator("img").count() == 0

    def used(field):
        groups = server.http.get("/admin/usage?by=model").json()["tenants"][tenant]["groups"]
        return {group["model"]: group[field] for group in groups if group[field]}

    def inputs():
        found = [s for s in samples(server) if s.name == "ray_warmfront_inputs_total"]
        return {s.labels["model"]: s.value for s in found if s.labels["tenant"] == tenant}

    assert (used("requests"), used("cancelled_requests")) == ({"embedder": 1, "reranker": 1}, {})
    eventually(lambda: [*used("replica_seconds")] == ["reranker"])
    eventually(lambda: inputs() == {"embedder": 1, "reranker": 2}, 60)
