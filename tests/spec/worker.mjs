// Answers one JSON line with another: what the reader makes of some rows, or what LangGraph.js's own saver reads.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

import { readDatabase } from "./reader/index.mjs";

const require = createRequire(new URL("../js/", import.meta.url));

/** A live value in the reader's notation. */
function noted(value) {
  if (value === undefined) return { $undefined: true };
  if (value === null || typeof value !== "object") return value;
  if (Array.isArray(value)) return value.map(noted);
  if (value instanceof Uint8Array) return { $bytes: Buffer.from(value).toString("base64") };
  if (value instanceof Set) return { $set: noted([...value]) };
  if (value instanceof Map) return { $map: noted([...value]) };
  if (value.constructor.name === "DeltaSnapshot") return { $snapshot: noted(value.value) };
  if (value.lc_kwargs) return { $message: { name: value.constructor.name, fields: noted({ ...value.lc_kwargs }) } };
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, noted(item)]));
}

async function state(saver, { config, parentConfig, checkpoint, metadata, pendingWrites }) {
  const { channel_values: values, ...fields } = checkpoint;
  const channels = Object.keys(metadata.counters_since_delta_snapshot ?? {}).filter((name) => !(name in values));
  const deltas = await saver.getDeltaChannelHistory({ config, channels });
  for (const history of Object.values(deltas)) history.writes = history.writes.map((write) => write[2]);
  const parent = parentConfig?.configurable.checkpoint_id ?? null;
  return noted({ parent, fields, metadata, values, deltas, writes: pendingWrites });
}

async function readOfficially(target, thread_id) {
  const saver = target.startsWith("postgres")
    ? require("@langchain/langgraph-checkpoint-postgres").PostgresSaver.fromConnString(target)
    : require("@langchain/langgraph-checkpoint-sqlite").SqliteSaver.fromConnString(target);
  try {
    const namespaces = {};
    for await (const { config } of saver.list({ configurable: { thread_id } })) {
      const { checkpoint_ns } = config.configurable;
      const history = (namespaces[checkpoint_ns] ??= []);
      const where = history.length ? config : { configurable: { thread_id, checkpoint_ns } };
      history.push(await state(saver, await saver.getTuple(where)));
    }
    return namespaces;
  } finally {
    await (saver.end?.() ?? saver.db.close());
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  const { rows, target, thread } = JSON.parse(line);
  console.log(JSON.stringify(rows ? readDatabase(rows) : await readOfficially(target, thread)));
}
