import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cluster.live.test_operations import samples
from tests.pooling import save_tiny_pooling
from tests.servers import eventually

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = '<img src=x onerror="document.title=1">'
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture
def page():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM).new_page()


def test_the_page_needs_the_admin_key_then_shows_scales_and_tries_a_prompt(
    server, new_tenant, page
):
    tenant, fetched, errors = new_tenant(replicas={"max": 1}), set(), []
    page.on("request", lambda request: fetched.add(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(f"{server.url}/dashboard")
    expect(page.get_by_label("Admin key")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_text("")
    for key in "acme-secret", "admin-secret":
        page.get_by_label("Admin key").fill(key)
        expect(page.locator("main")).to_be_hidden()
        page.get_by_role("button", name="Open").click()
        expect(page.get_by_role("alert")).to_have_text(
            re.compile("admin key" if "acme" in key else "^$")
        )
    page.reload()
    for replica in server.replicas():
        expect(page.locator("#pools")).to_contain_text(replica["id"])

    page.get_by_label(f"Replicas of {tenant}", exact=True).fill("0")
    page.keyboard.press("Enter")
    expect(page.locator("#scaled")).to_contain_text(f"{tenant} is now 0")
    assert server.http.get(f"/admin/tenants/{tenant}").json()["replicas"] == 0

    page.get_by_label("Tenant").select_option(tenant)
    for ending, cached in (f"One{MARKUP}", 0), (f"Two{MARKUP}", 32):
        page.get_by_label("Prompt").fill("Go on. " * 12 + ending)
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answer")).to_contain_text(f"with {cached} of")
    assert page.locator("#answer b").first.inner_text() in {r["id"] for r in server.replicas()}
    expect(page.locator("#answer mark").last).to_contain_text("Two<img src=x")
    expect(page.locator("#hits .figure")).to_have_text(re.compile(r"\d+%"))
    assert (page.locator("img").count(), page.title(), errors) == (0, "Warmfront", [])
    assert all(url.startswith(server.url) for url in fetched)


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


def log_in(page, server):
    page.goto(f"{server.url}/dashboard")
    page.get_by_label("Admin key").fill("admin-secret")
    page.get_by_role("button", name="Open").click()


def scale(page, label, replicas):
    page.get_by_label(label, exact=True).fill(str(replicas))
    page.keyboard.press("Enter")


def test_the_page_shows_and_scales_another_models_pools(server, add_model, new_tenant, page):
    add_model("org/embed", "embed", {"max": 1})
    tenant = new_tenant(
        allowed_models=["org/embed"], models={"org/embed": {"replicas": {"max": 1}}}
    )
    log_in(page, server)
    expect(
        page.locator("#pools tr", has_text="org/embed/shared").locator("td").nth(1)
    ).to_have_text("org/embed")
    page.get_by_label("Show").select_option("org/embed")
    expect(page.locator("#pools")).not_to_contain_text("tiny")
    scale(page, "Target of org/embed/shared", 0)
    expect(page.locator("#resized")).to_contain_text("org/embed/shared is now 0")
    assert server.http.get("/admin/models/org/embed").json()["replicas"] == 0

    page.get_by_label("Own replicas of").select_option("org/embed")
    scale(page, f"Replicas of org/embed/{tenant}", 0)
    expect(page.locator("#scaled")).to_contain_text(f"org/embed/{tenant} is now 0")
    terms = server.http.get(f"/admin/tenants/{tenant}").json()
    assert terms["models"]["org/embed"]["replicas"] == 0

    expect(page.locator("#model option")).to_have_text(["tiny", "org/alias", "org/embed"])
    page.get_by_label("Tenant").select_option(tenant)
    expect(page.locator("#model option")).to_have_text(["org/embed"])


@pytest.mark.long
def test_the_prompt_box_embeds_and_reranks_and_both_are_counted(server, add_model, tenant, page):
    add_model("embedder", "embed", {"max": 1})  # so that its task is unknown at first
    add_model("reranker", "rerank", 0)
    log_in(page, server)
    page.get_by_label("Own replicas of").select_option("reranker")
    scale(page, f"Replicas of reranker/{tenant}", 1)
    page.get_by_label("Tenant").select_option(tenant)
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
