"""The viewer, as the command serves it, in Chromium."""

import pytest
from langchain_core.messages import HumanMessage

from fixtures.python.scenarios import AES_KEY, encrypting
from langgraph_compat import SQLSaver
from langgraph_compat.thread.thread import KEY_VARIABLE
from langgraph_compat.ui.guards import TOKEN_VARIABLE
from tests.support.savers import config, put
from tests.support.viewer import chromium, in_order, running
from tests.ui.threads import forked_and_paused

TOKEN = "0123456789abcdef0123"
DEEP = "thread?id=analysis-returns"
PAGES = ["", "?q=absent", "storage", "thread?id=support-4819", DEEP] + [
    f"thread/{view}?id=support-4821" for view in ("changes", "state", "writes")
]
# WCAG's ratio of each piece of text to what lies behind it. The canvas turns any CSS colour into sRGB.
LEAST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const luminance = (colours) => {
    for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => c / 255)
      .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (e) => (e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : []);
  const hasText = (e) => [...e.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  return Math.min(...[...document.body.querySelectorAll("*")].filter(hasText).map((e) => {
    const ratio = luminance([getComputedStyle(e).color]) / luminance(behind(e));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


# There are few tests, since each starts a browser: Playwright's event loop must not outlive a test.
def test_the_demo(tmp_path):
    with running("--demo", TMPDIR=str(tmp_path), **{TOKEN_VARIABLE: TOKEN}) as url, chromium() as browser:
        assert len(list(tmp_path.iterdir())) == 1
        signed_in = browser.new_context(base_url=url, http_credentials={"username": "me", "password": TOKEN})
        page, requested, complaints = signed_in.new_page(), [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        for check in find_a_thread_by_keyboard, read_a_conversation, follow_the_lineage, fit_each_window_and_theme:
            check(page)
        assert complaints == []
        assert all(address.startswith(url) for address in requested)
        run_no_script(page)
    assert list(tmp_path.iterdir()) == []


def test_a_deep_agent_with_a_fork_and_a_pause(postgres_url):
    with SQLSaver(postgres_url, layout="compact", serde=encrypting()) as saver:
        for number in range(45):
            put(saver, {"messages": [HumanMessage("hello")]}, config(f"other-{number}"), {"user_id": "7"})
        forked_and_paused(saver, "0b7e41c2-draft")
    with running(postgres_url, **{KEY_VARIABLE: AES_KEY.decode()}) as url, chromium() as browser:
        page, complaints = browser.new_page(), []
        page.on("pageerror", complaints.append)
        page.goto(url)

        def follow(text, most=60):
            tab_to(page, text, most)
            enter(page)
            return page.locator("main").inner_text()

        assert "41\u201346 of 46 threads" in follow("Older threads", most=17)
        assert "1\u201340 of " in follow("← Previous", most=17)
        tab_to(page, "Metadata")
        page.keyboard.type("user_id:7")
        enter(page)
        assert page.locator("#hint").is_visible()
        assert page.evaluate("document.activeElement.value") == "user_id:7"
        page.keyboard.press("Control+a")
        page.keyboard.press("Delete")
        page.keyboard.press("Shift+Tab")
        page.keyboard.type(" 0b7e41 ")
        enter(page)
        in_order(follow("Draft a plan"), "Waiting for approval", "pay", "write_file", "Done", "edit_file", "Waiting")
        assert "Throw it away" not in page.locator(".conversation").inner_text()
        page.locator(".image img").scroll_into_view_if_needed()
        assert page.locator(".image img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 1
        assert "Two steps will do" not in page.locator(".conversation").inner_text()
        tab_to(page, "Reasoning")
        page.keyboard.press("Enter")
        assert "Two steps will do" in page.locator(".conversation").inner_text()

        page.reload()
        tab_to(page, "Lineage", most=12)
        page.keyboard.press("Enter")
        tab_to(page, "fork")
        enter(page)
        assert "Throw it away" in page.locator(".conversation").inner_text()
        assert page.locator(".notice.interrupted").count() == 0
        with page.expect_navigation():
            page.get_by_role("link", name="tools edit_file").click()
        assert page.locator(".diff > div").all_inner_texts()[1:] == [" mix", "-bake", "+fry"]
        for scheme in "light", "dark":
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(LEAST_CONTRAST) >= 4.5
        in_order(follow("State"), "files", "/plan.md", "fry")
        assert complaints == []


def tab_to(page, text, most=60):
    for _ in range(most):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText").startswith(text):
            return
    pytest.fail(f"the keyboard does not reach {text!r}")


def enter(page):
    with page.expect_navigation():
        page.keyboard.press("Enter")


def find_a_thread_by_keyboard(page):
    page.goto("/")
    while not page.locator(".count").count():  # they are counted in the background
        page.reload()
    tabs = [text.replace("~", "") for text in page.locator(".tabs a").all_inner_texts()]
    assert tabs == ["All", "Waiting 2", "Failed 2", "Unfinished", "Finished"]
    tab_to(page, "Metadata")
    page.keyboard.type("user_id = u-1042 ")
    enter(page)
    assert page.locator(".threads li").count() == 2
    tab_to(page, "Search messages")
    page.keyboard.type("A-")
    enter(page)
    assert page.locator(".threads li").count() == 1
    tab_to(page, "The kettle")
    enter(page)
    assert page.url.endswith("/thread?id=support-4821")
    assert "issue_refund" in page.locator(".notice.interrupted").inner_text()


def read_a_conversation(page):
    page.goto(DEEP)
    result = page.locator(".call", has_text="run_sql").locator(".result")
    assert "50,1260,73" not in result.inner_text()
    tab_to(page, "week,orders")
    page.keyboard.press("Enter")
    assert "50,1260,73" in result.inner_text()
    assert result.inner_text().count("week,orders") == 1


def follow_the_lineage(page):
    page.goto(DEEP)

    def middles(selector):
        boxes = page.eval_on_selector_all(selector, "all => all.map(e => e.getBoundingClientRect().toJSON())")
        return [box["top"] + box["height"] / 2 for box in boxes]

    assert len(middles(".picture circle:not(.halo)")) == 35
    dots = middles(".picture circle:not(.halo), .picture rect")
    assert dots == pytest.approx(middles(".picture a:not(.branch)"), abs=1)
    assert page.locator(".picture .branch").all_inner_texts() == ["fork", "researcher", "correspondent"]
    with page.expect_navigation():
        page.get_by_role("link", name="tools search_tickets").click()
    assert "112 tickets match" in page.locator("li.added").first.inner_text()
    assert "search_tickets" in page.locator(".picture [aria-current]").inner_text()


def fit_each_window_and_theme(page):
    for address in PAGES:
        page.goto(address or "/")
        backgrounds = set()
        for width, scheme in (320, "dark"), (1280, "light"):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, address
            assert page.evaluate(LEAST_CONTRAST) >= 4.5, (address, scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2


def run_no_script(page):
    """Even one that got into the page."""
    page.evaluate("""() => document.body.append(
      Object.assign(document.createElement("script"), {text: "document.title = 'ran'"}))""")
    assert page.title() != "ran"
