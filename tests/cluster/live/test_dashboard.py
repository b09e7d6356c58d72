import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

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
