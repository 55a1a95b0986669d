"""With no setting the viewer makes a token. Every request goes to the test's own servers on 127.0.0.1."""

import http.server
import threading
from urllib.parse import urlsplit

from langgraph_compat.ui.guards import Access
from tests.support.viewer import Page, chromium, client_for, crawl, running

BROWSER = {"Accept": "text/html,*/*"}


def test_only_the_printed_address_opens_it(samples):
    client = client_for(samples, access=(access := Access()))
    token = access.sign_in.partition("=")[2]
    for folder in "", access.folder:
        for path in "/", "/storage", "/static/style.css", "/absent", "/?token=", f"/{Access().sign_in}", "/?token=é":
            response = client.get(folder + path, headers=BROWSER)
            assert (response.status_code, "Set-Cookie" in response.headers) == (401, False)
            assert not any(word in f"{response.headers}{response.text}" for word in (token, access.folder, "samples"))

    response = client.get(f"/thread{access.sign_in}&id=support-4821", headers=BROWSER)
    assert (response.status_code, response.location) == (303, f"{access.folder}/thread?id=support-4821")
    assert token not in str(response.headers)
    pages = crawl(
        client,
        response.location,
        lambda url: "checkpoint=" not in url and url.count("support-4821") >= url.count("id="),
    )
    assert len(pages) > 5
    assert all(url.startswith(access.folder) and token not in url for url in pages)
    assert client.get("/").status_code == 401


def test_a_script_gets_its_page_at_once(samples):
    client = client_for(samples, access=(access := Access()))
    response = client.get(f"/{access.sign_in}")
    assert "support-4821" in Page(response).text
    assert access.sign_in.partition("=")[2] not in f"{response.headers}{response.text}"
    assert client.get("/storage").status_code == 200


def test_one_click_signs_a_browser_in_and_another_port_learns_nothing():
    seen = []

    class Neighbour(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.headers["Cookie"], self.headers["Referer"]))
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<a href="{url}">open</a>'.encode())

    with (
        running("--demo") as url,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as neighbour,
        chromium() as browser,
    ):
        threading.Thread(target=neighbour.serve_forever, daemon=True).start()
        try:
            page, answers = browser.new_page(), []
            page.on("response", lambda response: answers.append(response.status))
            page.goto(f"http://localhost:{neighbour.server_port}/")
            page.click("a")
            page.click("a.title")
            page.wait_for_selector("#lineage")
            assert urlsplit(url).query.partition("=")[2] not in page.url + page.content()
            assert max(answers) < 400
            seen.clear()
            with page.expect_navigation():
                page.evaluate(f"location.href = 'http://127.0.0.1:{neighbour.server_port}/'")
            assert seen[0] == (None, None)
        finally:
            neighbour.shutdown()
