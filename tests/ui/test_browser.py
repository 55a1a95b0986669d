"""The demo, as the command serves it, in Chromium."""

import pytest

from langgraph_compat.ui.guards import TOKEN_VARIABLE
from tests.support.viewer import chromium, running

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


# One test, since Playwright's event loop must not outlive it, and a worker that shared them would start a browser too.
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


def tab_to(page, text):
    for _ in range(60):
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
    assert page.locator(".tabs a").all_inner_texts() == ["All", "Waiting 2", "Failed 2", "Unfinished", "Finished"]
    tab_to(page, "Metadata")
    page.keyboard.type("user_id=u-1042")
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
