"""The command that serves the web viewer."""

import os
import signal
import sys
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec
from typing import Annotated

import typer

from langgraph_compat.cli import output
from langgraph_compat.cli.options import DatabaseArgument, Schema, key_from_environment, reading
from langgraph_compat.errors import InvalidInputError


def ui(
    database: DatabaseArgument = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="By default 8321. 0 takes a free one.")
    ] = 8321,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="By default 127.0.0.1. Any address but loopback needs your own token in $LANGGRAPH_COMPAT_UI_TOKEN.",
        ),
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also answer to this host name. It needs your own token. May be repeated."),
    ] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Show sample threads, and no database.")] = False,
    schema: Schema = None,
) -> None:
    """Serve a read-only web viewer, until Ctrl-C. It needs the extra `ui`."""
    if missing := [name for name in ("flask", "waitress") if find_spec(name) is None]:
        raise InvalidInputError(
            f"The viewer needs {' and '.join(missing)}. Install the extra 'langgraph-compat[ui]': "
            "in a clone, `pip install '.[ui]'`."
        )
    if demo and (database is not None or schema is not None):
        raise typer.BadParameter("give DB or --demo, not both.")
    from langgraph_compat.ui import server
    from langgraph_compat.ui.app import create_app
    from langgraph_compat.ui.guards import TOKEN_VARIABLE, Access

    access = Access(host, allow_host or (), os.environ.get(TOKEN_VARIABLE) or None)

    def announce(url: str) -> None:
        output.say(f"The viewer is at {url}{access.sign_in}")
        sys.stdout.flush()
        if access.token:
            output.note(f"Sign in with any user name, and the value of {TOKEN_VARIABLE} as the password.")

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        # So that the demo's file is removed too when a supervisor stops the viewer.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        if demo:
            database = stack.enter_context(server.sample_database())
        label = "Sample threads" if demo else None
        app = create_app(partial(reading, database, schema), access, key_from_environment(), label)
        server.serve(app, stack.enter_context(server.listen(host, port)), announce)
