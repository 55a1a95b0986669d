"""The Flask application: its routes, the headers of every response, and how an error becomes a page."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flask import Flask, Response, render_template, request
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.wrappers import Response as AnyResponse

from langgraph_compat.db.database import Database
from langgraph_compat.errors import CompatError, DatabaseError, InvalidInputError, SchemaError
from langgraph_compat.thread.brief import abbreviated, is_encrypted, parts_of
from langgraph_compat.thread.checkpoints import interrupt_json
from langgraph_compat.thread.thread import KEY_VARIABLE, UNREADABLE, Key, NotFoundError
from langgraph_compat.ui import api, captions, conversation, images, picture, text
from langgraph_compat.ui.guards import HEADERS, Access
from langgraph_compat.ui.overview import Overview
from langgraph_compat.ui.source import Source
from langgraph_compat.ui.thread_page import VIEWS, thread_page

# The first class that matches an error gives the status and the heading.
_ERRORS: list[tuple[type[CompatError] | tuple[type[CompatError], ...], int, str]] = [
    (NotFoundError, 404, "Not found"),
    (InvalidInputError, 400, "That did not work"),
    (DatabaseError, 503, "The database did not answer"),
    (SchemaError, 503, "The tables cannot be read"),
    (UNREADABLE, 409, "This cannot be read"),
    (CompatError, 500, "This cannot be read"),
]
# The functions that templates may call.
_HELPERS: list[Callable[..., Any]] = [
    abbreviated,
    captions.as_message,
    captions.is_quiet,
    captions.is_scheduling,
    captions.labels,
    captions.step_caption,
    captions.stop_caption,
    captions.thread_lines,
    conversation.approvals,
    conversation.details,
    interrupt_json,
    is_encrypted,
    parts_of,
    picture.tip,
    text.link,
]


def create_app(
    open_database: Callable[[], Database], access: Access, key: "Key | None" = None, label: str | None = None
) -> Flask:
    source = Source(open_database, key)
    app = Flask(__name__)
    app.jinja_options = {
        "finalize": text.visible,
        "undefined": StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
    }
    app.jinja_env.globals.update({helper.__name__: helper for helper in _HELPERS})
    app.jinja_env.globals.update(
        label=label or source.description, source=source, views=VIEWS, key_variable=KEY_VARIABLE
    )
    app.jinja_env.filters.update(text.FILTERS)

    overview = Overview(source)
    app.add_url_rule("/", "threads", overview.threads)
    app.add_url_rule("/storage", "storage", overview.storage)
    for view, path in VIEWS.items():
        app.add_url_rule(path, view, partial(thread_page, source, view))
    app.add_url_rule(images.PATH, "image", partial(images.image, source))
    for path in api.ROUTES:
        app.add_url_rule(path, path, partial(api.answer, source, path))

    @app.before_request
    def check_access() -> AnyResponse | None:
        try:
            return access.check(request)
        except HTTPException as refusal:
            if _wants_json():
                return _http_error(refusal)
            # A refusal is plain text, since the HTML pages would reveal the database's name.
            return Response(f"{refusal.description}\n", refusal.code, _headers_of(refusal), mimetype="text/plain")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    app.register_error_handler(CompatError, partial(_our_error, source))
    app.register_error_handler(HTTPException, _http_error)
    app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {access.folder: app.wsgi_app})  # type: ignore[method-assign]
    return app


def _wants_json() -> bool:
    return f"{request.path}/".startswith(api.PREFIX)


def _headers_of(error: HTTPException) -> list[tuple[str, str]]:
    return [header for header in error.get_headers() if header[0] != "Content-Type"]


def _our_error(source: Source, error: CompatError) -> Response:
    status, heading = next((status, heading) for kind, status, heading in _ERRORS if isinstance(error, kind))
    return _error(status, heading, source.runnable(str(error), request.args.get("id")))


def _http_error(error: HTTPException) -> Response:
    message = {
        404: f"The viewer has no page at this address. {api.PREFIX}openapi.json describes its JSON routes.",
        405: "The viewer only reads.",
        500: "The viewer failed on this page. Its terminal has the details.",
    }.get(error.code or 500, error.description or "")
    response = _error(error.code or 500, error.name.capitalize(), message)
    response.headers.extend(_headers_of(error))
    return response


def _error(status: int, heading: str, message: str) -> Response:
    if _wants_json():
        return api.response({"error": message, "status": status}, status)
    is_inside = "id" in request.args and (len(request.args) > 1 or request.path != VIEWS["conversation"])
    back = text.link(VIEWS["conversation"], id=request.args["id"]) if is_inside else None
    return Response(render_template("error.html", status=status, heading=heading, message=message, back=back), status)
