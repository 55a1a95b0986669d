"""The commands that look after a database: migrate, prune, update, stop, delete, erase, redact, stats and verify."""

import re
from dataclasses import asdict
from datetime import timedelta
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from langgraph_compat.cli import output
from langgraph_compat.cli.options import (
    DatabaseArgument,
    Json,
    Schema,
    ThreadId,
    Threads,
    changing,
    database_of,
    key_from_environment,
    reading,
    shifted,
)
from langgraph_compat.cli.output import counted
from langgraph_compat.db import indexes
from langgraph_compat.db import schema as schemas
from langgraph_compat.db.database import Database
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.maintenance import batches, erasure, redaction, retention, sizes, verification
from langgraph_compat.maintenance.removal import Removed
from langgraph_compat.maintenance.threads import ThreadUpdate, update_thread
from langgraph_compat.maintenance.verification import Finding
from langgraph_compat.thread import catalog
from langgraph_compat.thread import metadata as thread_metadata
from langgraph_compat.thread.thread import SealedError
from langgraph_compat.transfer.access import open_database
from langgraph_compat.wire.postgres_document import survives_jsonb


def migrate(
    database: DatabaseArgument = None,
    status: Annotated[bool, typer.Option("--status", help="Only say whether the tables are current.")] = False,
    sql: Annotated[bool, typer.Option("--sql", help="Only print the SQL that would make them current.")] = False,
    distribute: Annotated[
        bool, typer.Option("--distribute", help="Also spread the tables over a Citus cluster, by thread.")
    ] = False,
    index_recent: Annotated[
        bool, typer.Option("--index-recent", help="Also build the index that lists threads by their last activity.")
    ] = False,
    index_status: Annotated[
        bool, typer.Option("--index-status", help="Also build the index that finds interrupted and failed threads.")
    ] = False,
    index_metadata: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Also build an index that finds threads by this key. May be repeated."),
    ] = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Create the tables, or bring them up to date."""
    if status and sql:
        raise typer.BadParameter("give --status or --sql, not both.")
    with reading(database, schema) if status or sql else open_database(database_of(database), schema) as db:
        run = db.run_without_schema_check
        wanted = run(lambda conn: indexes.wanted(conn.tables, index_recent, index_status, index_metadata or ()))
        if distribute and not (status or sql):
            run(lambda conn: conn.admin.distribution(start=True))  # refuses before anything is changed
            db.migrate()
            db.write(partial(schemas.migrate, distribute=True), atomic=False)
        found = run(schemas.inspect) if status or sql else db.migrate()
        pending = partial(schemas.pending_statements, found=found, qualified=bool(schema), distribute=distribute)
        statements = run(pending) if sql else []
        if wanted and not (status or sql):
            db.write(partial(indexes.build, indexes=wanted), atomic=False)
        index_statements = run(lambda conn: list(indexes.statements(conn, wanted))) if sql else []
        built = run(indexes.present)
        is_distributed = run(lambda conn: conn.admin.is_distributed())
    latest = schemas.REVISIONS[-1]
    if as_json:
        state: dict[str, object] = {"current": found.is_current, "revision": found.revision, "latest_revision": latest}
        state |= {"distributed": is_distributed} if distribute or is_distributed else {}
        state |= {"indexes": built} if built or wanted else {}
        state |= {"index_statements": index_statements} if sql and wanted else {}
        output.print_json(state | ({"statements": statements} if sql else {}))
    elif statements or index_statements:
        for statement in (*(["BEGIN", *statements, "COMMIT"] if statements else []), *index_statements):
            for line in f"{statement.strip().removesuffix(';')};".expandtabs(4).split("\n"):
                output.say(line.rstrip())
    elif found.is_current:
        spread = ", and distributed" if is_distributed else ", but not distributed" if distribute else ""
        output.say(f"{'-- ' if sql else ''}The tables are current, at revision {latest}{spread}.")
        if built or wanted:
            output.say(f"{'-- ' if sql else ''}Indexes for finding threads: {', '.join(built) or 'none'}.")
    elif found.revision is not None:
        output.say(f"The tables are behind: at revision {found.revision}, and the latest is {latest}.")
    elif found.has_official_tables:
        output.say("The tables are behind: they are an official saver's, and have not been migrated.")
    else:
        output.say("There are no checkpoint tables yet.")


_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}

DryRun = Annotated[bool, typer.Option("--dry-run", help="Count what would be deleted, and delete nothing.")]
Rewrite = Annotated[
    bool, typer.Option("--reclaim", help="Postgres: then rewrite the tables. Readers and writers wait meanwhile.")
]


def _duration(text: str) -> timedelta:
    if found := re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", text.strip()):
        return timedelta(**{_UNITS[found[2]]: float(found[1])})
    raise typer.BadParameter("give a number and one of s, m, h, d or w, such as 30d.", param_hint="--idle-for")


def _metadata(pairs: list[str], *, is_filter: bool = True) -> dict[str, Any]:
    try:
        return thread_metadata.parse(pairs, is_filter=is_filter)
    except InvalidInputError as error:
        raise typer.BadParameter(str(error), param_hint="--metadata") from None


def _existing(db: Database, thread_ids: list[str]) -> list[str]:
    """A mistyped id is an error before anything is deleted. Leftovers under an id count as existing."""
    for thread_id in thread_ids:
        if not any(db.read(partial(catalog.look, thread_id=thread_id))):
            catalog.require(db, thread_id)
    return list(dict.fromkeys(thread_ids))


_REASONS = {
    "snapshot": "for the snapshot that channel {channel!r} is read from",
    "writes": "for the writes that channel {channel!r} is read from",
    "fork": "where branches part that read channel {channel!r}",
    "sends": "for the Sends of a checkpoint in an old format",
    "subgraph": "of subgraphs",
    "javascript": "for channel {channel!r}, which LangGraph.js wrote in the last hour and may be reading",
    "unmovable": "whose part in channel {channel!r} cannot be moved",
    "unread": "that may hold removed messages or files. Without the key or the serializer, those cannot be sorted out",
    "conversation": "to hold the messages that were summarized or trimmed",
}


def _report(removed: Removed, dry_run: bool, reclaimed: sizes.Reclaimed | None, as_json: bool, **more: Any) -> None:
    if as_json:
        disk = {"reclaimed_bytes": reclaimed and reclaimed.bytes}
        disk |= {"disk_bytes_before": reclaimed.before, "disk_bytes": reclaimed.after} if reclaimed else {}
        return output.print_json({**asdict(removed), "dry_run": dry_run, **disk, **more})
    output.say(
        f"{'Would delete' if dry_run else 'Deleted'} {counted(removed.checkpoints, 'checkpoint')} and "
        f"{counted(removed.writes, 'write')}, {decimal(removed.bytes)}, "
        f"including {counted(removed.threads, 'whole thread')}."
    )
    for kept in removed.kept:
        why = _REASONS[kept.reason].format(channel=kept.channel)
        output.say(f"{'Would keep' if dry_run else 'Kept'} {counted(kept.checkpoints, 'more checkpoint')} {why}.")
    if reclaimed is not None:
        output.say(
            f"Gave {decimal(reclaimed.bytes)} back to the disk: the database took {decimal(reclaimed.before)} "
            f"and takes {decimal(reclaimed.after)}."
        )
        if not reclaimed.is_log_empty:
            output.say("A reader's open transaction keeps the WAL from shrinking. Reclaim again once it has ended.")


def prune(
    database: DatabaseArgument = None,
    keep_last: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep each thread's last N checkpoints.")
    ] = None,
    idle_for: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Delete threads idle for longer, such as 12h or 30d.")
    ] = None,
    metadata: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="Only threads whose metadata has this. VALUE is JSON or text. May be repeated.",
        ),
    ] = None,
    threads: Threads = None,
    spare_interrupted: Annotated[bool, typer.Option(help="Keep idle threads that wait for an answer.")] = True,
    spare_pinned: Annotated[bool, typer.Option(help="Keep idle threads that are pinned.")] = True,
    dry_run: DryRun = False,
    reclaim: Annotated[
        bool, typer.Option("--reclaim", help="Then give free space back to the disk. Writers wait meanwhile.")
    ] = False,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Delete old checkpoints and idle threads, beside live writers. No kept checkpoint's state changes."""
    has_rule = keep_last is not None or idle_for is not None
    if not has_rule and (not reclaim or metadata or threads):
        raise typer.BadParameter("give --keep-last, --idle-for or both; or --reclaim alone.")
    policy = retention.Policy(keep_last, None if idle_for is None else _duration(idle_for), _metadata(metadata or []))
    policy = policy._replace(spare_interrupted=spare_interrupted, spare_pinned=spare_pinned)
    parts, key = list[Removed](), key_from_environment()
    with (reading if dry_run else changing)(database, schema) as db:
        policy = policy._replace(thread_ids=_existing(db, threads) if threads else None)
        if reclaim:
            db.read(lambda conn: conn.admin.require_owner())  # before anything is deleted
        with output.progress("Threads") as advance:
            for removed in retention.apply(db, policy, dry_run=dry_run, serializer=key) if has_rule else ():
                parts += [removed] if removed != Removed() else []
                advance(1)
        _report(Removed.total(parts), dry_run, sizes.reclaim(db) if reclaim and not dry_run else None, as_json)


def delete(
    database: DatabaseArgument = None,
    threads: Annotated[
        list[str] | None, typer.Option("--thread", "-t", metavar="ID", help="A thread to delete. May be repeated.")
    ] = None,
    dry_run: DryRun = False,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Delete whole threads."""
    if not threads:
        raise typer.BadParameter("name each thread to delete with --thread.")
    with (reading if dry_run else changing)(database, schema) as db:
        pacer = batches.Pacer(db)
        removed = (retention.delete_counting(db, name, dry_run=dry_run, pacer=pacer) for name in _existing(db, threads))
        _report(Removed.total(removed), dry_run, None, as_json)


def update(
    database: DatabaseArgument = None,
    thread: ThreadId = None,
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="Its title. Empty for the default one.")] = None,
    metadata: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE", help="Set this key. VALUE is JSON or text, and null removes the key. May be repeated."
        ),
    ] = None,
    pinned: Annotated[
        bool | None, typer.Option("--pin/--unpin", help="List it first, and spare it in retention.")
    ] = None,
    schema: Schema = None,
) -> None:
    """Change a thread's title, metadata or pin."""
    database, thread_id = shifted(database, thread, names="THREAD")
    if title is None and pinned is None and not metadata:
        raise typer.BadParameter("give --title, --metadata, --pin or --unpin.")
    if not survives_jsonb(title or ""):
        raise typer.BadParameter("give it in valid Unicode.", param_hint="--title")
    change = ThreadUpdate(_metadata(metadata or [], is_filter=False), title, pinned)
    with changing(database, schema) as db:
        catalog.require(db, thread_id)
        try:
            update_thread(db, thread_id, change, None)
        except SealedError:  # only now, since the application may have no key for a thread in the clear
            update_thread(db, thread_id, change, key_from_environment())
    output.say(f"Updated thread {thread_id!r}.")


def stop(
    database: DatabaseArgument = None, thread: ThreadId = None, schema: Schema = None, as_json: Json = False
) -> None:
    """Stop a thread's run, in any process, before its next node."""
    from langgraph_compat.runs.claim import stop_runs  # it imports LangGraph

    database, thread_id = shifted(database, thread, names="THREAD")
    with changing(database, schema) as db:
        if not (is_stopped := survives_jsonb(thread_id) and db.call(partial(stop_runs, db, thread_id))):
            catalog.require(db, thread_id)
    if as_json:
        return output.print_json({"stopped": is_stopped})
    output.say(f"Stopped the run on thread {thread_id!r}." if is_stopped else f"Thread {thread_id!r} has no run.")


class OthersChoice(StrEnum):
    KEEP = "keep"
    ERASE = "erase"


def erase(
    database: DatabaseArgument = None,
    metadata: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Erase the threads whose metadata has this. May be repeated."),
    ] = None,
    others: Annotated[
        OthersChoice | None, typer.Option(help="What becomes of others' threads in which the person took part.")
    ] = None,
    dry_run: DryRun = False,
    no_rewrite: Annotated[
        bool, typer.Option("--no-rewrite", help="SQLite: only zero free pages. Writers go on, and fragments can stay.")
    ] = False,
    reclaim: Rewrite = False,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Erase a person's threads, and rid a SQLite file of their text."""
    if not metadata:
        raise typer.BadParameter("say whose threads to erase, as in --metadata user_id=42.")
    wanted = _metadata(metadata)
    if any(not pair.partition("=")[2] for pair in metadata):  # as a shell variable that is not set leaves it
        raise typer.BadParameter("""a value is missing. For the empty text, give 'KEY=""'.""", param_hint="--metadata")
    with (reading if dry_run else changing)(database, schema) as db:
        if reclaim:
            db.read(lambda conn: conn.admin.require_owner())  # before anything is deleted
        erased = erasure.erase_threads(
            db, wanted, others=others.value if others else None, dry_run=dry_run, rewrite=not no_rewrite
        )
        for thread_id in () if as_json else erased:
            output.say(f"{'Would erase' if dry_run else 'Erased'} thread {thread_id!r}.")
        reclaimed = sizes.reclaim(db) if reclaim and not dry_run else None
        _report(erased.removed, dry_run, reclaimed, as_json, notes=list(erased.notes))
        for note in () if as_json else erased.notes:
            output.say(f"Note: {note}.")


def redact(
    database: DatabaseArgument = None,
    keep_metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Leave this key's value as it is. May be repeated.")
    ] = None,
    exclude_metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Remove this key, secret or not. May be repeated.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Name the keys, and change nothing.")] = False,
    reclaim: Rewrite = False,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Put a digest in place of each secret in stored metadata, and rid a SQLite file of the secrets."""
    with (reading if dry_run else changing)(database, schema) as db:
        if reclaim:
            db.read(lambda conn: conn.admin.require_owner())  # before anything is changed
        found = redaction.redact(db, keep_metadata or (), exclude_metadata or (), dry_run=dry_run)
        if reclaim and not dry_run:
            sizes.reclaim(db)
        left = db.backend.admin.left_in_files if found.threads and not (reclaim or dry_run) else ""
    if as_json:
        return output.print_json({**asdict(found), "dry_run": dry_run})
    output.say(f"{'Would redact' if dry_run else 'Redacted'} {counted(found.threads, 'thread')}.")
    if found.keys:
        output.print_table(["KEY", "CHECKPOINTS"], found.keys.items(), right=["CHECKPOINTS"])
    if left:
        output.say(f"The old rows stay {left}.")


def stats(
    database: DatabaseArgument = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="How many threads and channels.")] = 10,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Show the database's size, and its largest threads and channels."""
    with reading(database, schema) as db:
        found = sizes.stats(db, top)
    if as_json:
        return output.print_json(asdict(found))
    output.say(
        f"{counted(found.threads, 'thread')}, {counted(found.checkpoints, 'checkpoint')}, "
        f"{decimal(found.bytes)} of values, {decimal(found.disk_bytes)} on disk"
    )
    if found.plaintext_threads < found.threads:
        output.say(f"Values that are not encrypted remain in {counted(found.plaintext_threads, 'thread')}.")
    output.say()
    rows = ((size.thread_id, size.checkpoints, decimal(size.bytes)) for size in found.largest_threads)
    output.print_table(["THREAD", "CHECKPOINTS", "SIZE"], rows, right=["CHECKPOINTS", "SIZE"])
    output.say()
    channels = ((size.thread_id, size.channel, decimal(size.bytes)) for size in found.largest_channels)
    output.print_table(["THREAD", "CHANNEL", "SIZE"], channels, right=["SIZE"])


def _say(finding: Finding) -> None:
    place = {"thread": finding.thread_id, "namespace": finding.namespace or None}
    place |= {"checkpoint": finding.checkpoint_id, "channel": finding.channel}
    where = ", ".join(f"{name} {value!r}" for name, value in place.items() if value is not None)
    label = ("damage", "red") if finding.is_damage else ("note", "yellow")
    output.say(output.styled(label, f" {finding.kind}: {where}: {finding.detail}"))


def verify(
    database: DatabaseArgument = None, threads: Threads = None, schema: Schema = None, as_json: Json = False
) -> None:
    """Check every stored value and link. Exits with 1 if anything is damaged, or could not be read."""
    findings: list[Finding] = []
    checked, key = 0, key_from_environment()
    with reading(database, schema) as db, output.progress("Threads") as advance:
        for thread_id in _existing(db, threads) if threads else catalog.all_thread_ids(db):
            findings += verification.verify_thread(db, thread_id, key)
            checked += 1
            advance(1)
    damaged = len({finding.thread_id for finding in findings if finding.is_damage})
    unchecked = sum(finding.values for finding in findings)
    if as_json:
        counts = {"threads": checked, "damaged_threads": damaged, "unchecked_values": unchecked}
        output.print_json(counts | {"findings": list(map(asdict, findings))})
    else:
        for finding in findings:
            if finding.kind != "unchecked":  # one total follows
                _say(finding)
        found = f"{damaged:,} damaged" if damaged else "no damage in what could be read" if unchecked else "no damage"
        output.say(f"Checked {counted(checked, 'thread')}: {found}.")
        if unchecked:
            advice = " Call `verify` on a saver that has it" + ("." if key else ", or set LANGGRAPH_AES_KEY.")
            output.say(f"Could not check {counted(unchecked, 'value')} that only your serializer reads.{advice}")
    raise typer.Exit(1 if damaged or unchecked else 0)
