"""The Flask application: its routes, the headers of every response, and how an error becomes a page."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flask import Flask, Response, render_template, request
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.wrappers import Response as AnyResponse

from langgraph_compat.errors import CompatError, DatabaseError, InvalidInputError, SchemaError
from langgraph_compat.thread.brief import parts_of
from langgraph_compat.thread.checkpoints import interrupt_json
from langgraph_compat.thread.thread import KEY_VARIABLE, Key, NotFoundError
from langgraph_compat.ui import captions, conversation, picture, text
from langgraph_compat.ui.guards import HEADERS, Access
from langgraph_compat.ui.overview import Opener, Overview
from langgraph_compat.ui.thread_page import VIEWS, thread_page

# The first class that matches an error gives the status and the heading.
_ERRORS: list[tuple[type[CompatError], int, str]] = [
    (NotFoundError, 404, "Not found"),
    (InvalidInputError, 400, "That did not work"),
    (DatabaseError, 503, "The database did not answer"),
    (SchemaError, 503, "The tables cannot be read"),
    (CompatError, 500, "This cannot be read"),
]
# The functions that templates may call.
_HELPERS: list[Callable[..., Any]] = [
    captions.as_message,
    captions.is_quiet,
    captions.is_scheduling,
    captions.labels,
    captions.step_caption,
    captions.stop_caption,
    captions.thread_line,
    conversation.approvals,
    conversation.other_blocks,
    interrupt_json,
    parts_of,
    picture.tip,
    text.link,
]


def create_app(open_database: Opener, access: Access, key: "Key | None" = None, label: str | None = None) -> Flask:
    """Each request opens the database anew, so a slow request holds up no other, and a migration is noticed."""
    with open_database() as db:
        db.read(lambda conn: None)  # a wrong address fails now, in the terminal
        label = label or db.connector.description

    app = Flask(__name__)
    app.jinja_options = {
        "finalize": text.visible,
        "undefined": StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
    }
    app.jinja_env.globals.update({helper.__name__: helper for helper in _HELPERS})
    app.jinja_env.globals.update(label=label, views=VIEWS, key_variable=KEY_VARIABLE)
    app.jinja_env.filters.update(text.FILTERS)

    overview = Overview(open_database, key)
    app.add_url_rule("/", "threads", overview.threads)
    app.add_url_rule("/storage", "storage", overview.storage)
    for view, path in VIEWS.items():
        app.add_url_rule(path, view, partial(thread_page, open_database, key, view))

    @app.before_request
    def check_access() -> AnyResponse | None:
        try:
            return access.check(request)
        except HTTPException as refusal:
            # A refusal is plain text, since the HTML pages would reveal the database's name.
            headers = [header for header in refusal.get_headers() if header[0] != "Content-Type"]
            return Response(f"{refusal.description}\n", refusal.code, headers, mimetype="text/plain")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    app.register_error_handler(CompatError, _our_error)
    app.register_error_handler(HTTPException, _http_error)
    app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {access.folder: app.wsgi_app})  # type: ignore[method-assign]
    return app


def _our_error(error: CompatError) -> tuple[str, int]:
    status, heading = next((status, heading) for kind, status, heading in _ERRORS if isinstance(error, kind))
    return _error_page(heading, str(error)), status


def _http_error(error: HTTPException) -> tuple[str, int, list[tuple[str, str]]]:
    message = {
        404: "The viewer has no page at this address.",
        405: "The viewer only reads.",
        500: "The viewer failed on this page. Its terminal has the details.",
    }.get(error.code or 500, error.description or "")
    return _error_page(error.name.capitalize(), message), error.code or 500, error.get_headers()


def _error_page(heading: str, message: str) -> str:
    is_inside = "id" in request.args and (len(request.args) > 1 or request.path != VIEWS["conversation"])
    back = text.link(VIEWS["conversation"], id=request.args["id"]) if is_inside else None
    return render_template("error.html", heading=heading, message=message, back=back)
