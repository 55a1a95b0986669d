// A thread's rows to its checkpoints: docs/wire-format.md.
import { createHash } from "node:crypto";

import { content, expand } from "./compact.mjs";
import { foldKnown } from "./reducers.mjs";
import { decode, Encrypted, fromMsgpack, mapValues } from "./values.mjs";

const TASKS = "__pregel_tasks";
const BEFORE_FIRST_SAVE = "00000000-0000-6000-8000-000000000000";

// UTF-8 sorts by code point. JavaScript's own strings do not.
const compareText = (a, b) => Buffer.compare(Buffer.from(a), Buffer.from(b));
const writeOrder = (a, b) =>
  compareText(a.task_path ?? "", b.task_path ?? "") || compareText(a.task_id, b.task_id) || a.idx - b.idx;
const greatest = (versions) => Object.values(versions).reduce((a, b) => (b > a ? b : a));
const idOf = (row) => row.checkpoint_id ?? row.thread_ts ?? row.checkpoint.id;
const parentOf = (row) => row.parent_checkpoint_id ?? row.parent_ts ?? null;

class Namespace {
  constructor(tables, name) {
    this.rows = (table) => (tables[table] ?? []).filter((row) => (row.checkpoint_ns ?? "") === name);
    this.pieces = new Map((tables.compat_pieces ?? []).map((row) => [row.piece_id.toString("hex"), row.data]));
    this.checkpoints = new Map(this.rows("checkpoints").map((row) => [idOf(row), row]));
    this.writeRows = [...this.rows("writes"), ...this.rows("checkpoint_writes")].sort(writeOrder);
  }

  piece = (id) => {
    const data = this.pieces.get(id.toString("hex"));
    if (!data) throw new Error("a piece is missing");
    return data;
  };

  /** The oldest tables have no `type`. */
  value(type, bytes) {
    return decode(...expand(type ?? (bytes[0] === 0x80 ? "pickle" : "json"), bytes, this.piece));
  }

  writes(id, channel) {
    return this.writeRows
      .filter((row) => idOf(row) === id && (channel === undefined || row.channel === channel))
      .map((row) => [row.task_id, row.channel, this.value(row.type, row.blob ?? row.value)]);
  }

  container(bytes) {
    const [fields, stored] = fromMsgpack(bytes);
    const value = ([type, { $bytes }]) => this.value(type, Buffer.from($bytes, "base64"));
    return { ...fields, channel_values: mapValues(stored, value) };
  }

  sqliteCheckpoint({ type, checkpoint }) {
    if (type === "compact-checkpoint-2") return this.container(content(checkpoint));
    return type === "compat-apart-1" ? this.container(checkpoint) : this.value(type, checkpoint);
  }

  postgresCheckpoint(row) {
    const { compat_stowed_1: stowed, ...checkpoint } = row.checkpoint;
    if ("compat-sealed-1" in checkpoint.channel_versions) throw new Encrypted("sealed");
    const values = { ...checkpoint.channel_values };
    const isShallow = !("checkpoint_id" in row);
    for (const blob of this.rows("checkpoint_blobs")) {
      const version = checkpoint.channel_versions[blob.channel];
      if (version !== undefined && (isShallow || blob.version === String(version)) && blob.type !== "empty") {
        values[blob.channel] = this.value(blob.type, blob.blob);
      }
    }
    const sends = this.writeRows
      .filter((write) => write.channel === TASKS && (isShallow || (checkpoint.v < 4 && idOf(write) === parentOf(row))))
      .map((write) => this.value(write.type, write.blob));
    if (isShallow) checkpoint.pending_sends = sends;
    else if (sends.length) {
      values[TASKS] = sends;
      checkpoint.channel_versions = { ...checkpoint.channel_versions, [TASKS]: greatest(checkpoint.channel_versions) };
    }
    const rest = stowed ? this.container(Buffer.from(stowed, "base64")) : {};
    return { ...checkpoint, ...rest, channel_values: { ...values, ...rest.channel_values } };
  }

  checkpoint(row) {
    return Buffer.isBuffer(row.checkpoint) ? this.sqliteCheckpoint(row) : this.postgresCheckpoint(row);
  }

  transcript(id, head) {
    const { parent_transcript_id: parent, fork_seq: forkSeq } = this.rows("compat_transcripts").find(
      (row) => row.transcript_id === id,
    );
    const own = this.rows("compat_transcript_entries")
      .filter((row) => row.transcript_id === id && row.seq <= head)
      .sort((a, b) => a.seq - b.seq)
      .map((row) => this.value(row.type, row.blob));
    const entries = [...(parent ? this.transcript(parent, Math.min(head, forkSeq)) : []), ...own];
    if (entries.length !== head) throw new Error("a transcript lacks entries");
    return entries;
  }

  delta(row, channel) {
    const history = { writes: [] };
    while (!("seed" in history) && (row = this.checkpoints.get(parentOf(row)))) {
      history.writes.unshift(...this.writes(idOf(row), channel).map((write) => write[2]));
      const values = this.checkpoint(row).channel_values;
      if (channel in values) history.seed = values[channel];
    }
    return history;
  }

  state(row) {
    const { channel_values: stored, ...fields } = this.checkpoint(row);
    const metadata = Buffer.isBuffer(row.metadata) ? JSON.parse(row.metadata.toString()) : (row.metadata ?? {});
    const around = { parent: parentOf(row), metadata, writes: this.writes(idOf(row)) };
    if (fields.$pickle) return { ...around, pickled: fields };
    const values = mapValues(stored, (value) => (value?.$transcript ? this.transcript(...value.$transcript) : value));
    const unstored = Object.keys(metadata.counters_since_delta_snapshot ?? {}).filter((name) => !(name in values));
    const deltas = Object.fromEntries(unstored.map((channel) => [channel, this.delta(row, channel)]));
    return { ...around, fields, values, deltas, folded: foldKnown(deltas) };
  }

  /** Newest first, so the latest state leads. */
  history() {
    const ids = [...this.checkpoints.keys()].sort(compareText).reverse();
    return ids.map((id) => this.state(this.checkpoints.get(id)));
  }
}

/** A Python literal stays as it is spelled. */
function sessionKey(spelling) {
  const [, tag, bytes] = /^compat-key-object:(.*):(.*)$/.exec(spelling) ?? [];
  return tag ? decode(tag, Buffer.from(bytes, "base64")) : spelling;
}

function session(root, latest) {
  if (latest && !latest.metadata.compat_session) return null;
  const pending = root.writes(latest?.fields.id ?? BEFORE_FIRST_SAVE, "__session_pending__").map((write) => write[2]);
  if (!latest) return pending.length ? { state: null, pending } : null;
  const channel = (spelling) =>
    [...spelling].length > 200 ? `compat-key-hash:${createHash("sha256").update(spelling).digest("hex")}` : spelling;
  const state = latest.fields.compat_session_keys.map((key) => [sessionKey(key), latest.values[channel(key)]]);
  return { state, pending };
}

/** `tables` holds one thread's rows by table. */
export function readThread(tables) {
  const names = new Set(tables.checkpoints.map((row) => row.checkpoint_ns ?? ""));
  const namespaces = Object.fromEntries([...names].map((name) => [name, new Namespace(tables, name).history()]));
  return { namespaces, session: session(new Namespace(tables, ""), namespaces[""]?.[0]) };
}
