"""The commands that bound a database's growth and check it: prune, delete, stats and verify."""

import re
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import Annotated, Any

import orjson
import typer
from rich.filesize import decimal

from langgraph_compat.cli import output
from langgraph_compat.cli.options import Database, Json, Schema, Threads, changing, reading
from langgraph_compat.cli.output import counted
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.transfer import presence
from langgraph_compat.storage.upkeep import catalog, retention, sizes, verification
from langgraph_compat.storage.upkeep.removal import Removed
from langgraph_compat.storage.upkeep.verification import Finding

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}

DryRun = Annotated[bool, typer.Option("--dry-run", help="Count what would be deleted, and delete nothing.")]


def _duration(text: str) -> timedelta:
    if found := re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", text.strip()):
        return timedelta(**{_UNITS[found[2]]: float(found[1])})
    raise typer.BadParameter("give a number and one of s, m, h, d or w, such as 30d.", param_hint="--idle-for")


def _metadata(pairs: list[str]) -> dict[str, Any]:
    wanted: dict[str, Any] = {}
    for key, equals, text in (pair.partition("=") for pair in pairs):
        if not equals or key in wanted:
            raise typer.BadParameter("give each key once, as KEY=VALUE.", param_hint="--metadata")
        try:
            wanted[key] = orjson.loads(text)
        except orjson.JSONDecodeError:
            wanted[key] = text
    return wanted


def _existing(store: Store, thread_ids: list[str]) -> list[str]:
    """A mistyped id is an error before anything is deleted. Leftovers under an id count as existing."""
    for thread_id in thread_ids:
        if not any(store.read(partial(presence.look, thread_id=thread_id))):
            presence.require(store, thread_id)
    return list(dict.fromkeys(thread_ids))


def _report(removed: Removed, dry_run: bool, reclaimed: int | None, as_json: bool) -> None:
    if as_json:
        return output.print_json({**asdict(removed), "dry_run": dry_run, "reclaimed_bytes": reclaimed})
    output.say(
        f"{'Would delete' if dry_run else 'Deleted'} {counted(removed.checkpoints, 'checkpoint')} and "
        f"{counted(removed.writes, 'write')}, {decimal(removed.bytes)}, "
        f"including {counted(removed.threads, 'whole thread')}."
    )
    if reclaimed is not None:
        output.say(f"Gave {decimal(reclaimed)} back to the disk.")


def prune(
    database: Database = None,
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
            help="Only threads whose latest metadata has this. VALUE is JSON, or else text. May be repeated.",
        ),
    ] = None,
    threads: Threads = None,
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
    total = Removed()
    with (reading if dry_run else changing)(database, schema) as store:
        policy = policy._replace(thread_ids=_existing(store, threads) if threads else None)
        if reclaim:
            store.read(sizes.require_owner)  # before anything is deleted
        with output.progress("Threads") as advance:
            for removed in retention.apply(store, policy, dry_run=dry_run) if has_rule else ():
                total += removed
                advance(1)
        _report(total, dry_run, sizes.reclaim(store) if reclaim and not dry_run else None, as_json)


def delete(
    database: Database = None,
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
    with (reading if dry_run else changing)(database, schema) as store:
        removed = (retention.delete_counting(store, name, dry_run=dry_run) for name in _existing(store, threads))
        _report(sum(removed, Removed()), dry_run, None, as_json)


def stats(
    database: Database = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="How many threads and channels.")] = 10,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Show the database's size, and its largest threads and channels."""
    with reading(database, schema) as store:
        found = sizes.stats(store, top)
    if as_json:
        return output.print_json(asdict(found))
    output.say(
        f"{counted(found.threads, 'thread')}, {counted(found.checkpoints, 'checkpoint')}, "
        f"{decimal(found.bytes)} of values, {decimal(found.disk_bytes)} on disk"
    )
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


def verify(database: Database = None, threads: Threads = None, schema: Schema = None, as_json: Json = False) -> None:
    """Check every stored value and link. Exits with 1 if anything is damaged."""
    findings: list[Finding] = []
    checked = 0
    with reading(database, schema) as store, output.progress("Threads") as advance:
        for thread_id in _existing(store, threads) if threads else catalog.all_thread_ids(store):
            findings += verification.verify_thread(store, thread_id)
            checked += 1
            advance(1)
    damaged = len({finding.thread_id for finding in findings if finding.is_damage})
    if as_json:
        output.print_json({"threads": checked, "damaged_threads": damaged, "findings": list(map(asdict, findings))})
    else:
        for finding in findings:
            _say(finding)
        output.say(f"Checked {counted(checked, 'thread')}: {f'{damaged:,} damaged' if damaged else 'no damage'}.")
    raise typer.Exit(1 if damaged else 0)
