// The reducers of a deep agent: "Delta channels" in docs/wire-format.md.
import { isMap } from "./values.mjs";

/** An array of the one value that an Overwrite sets, or null for any other write. */
function overwritten(write) {
  if (write?.$object?.name === "Overwrite") return [write.$object.kwargs.value];
  if (!isMap(write)) return null;
  if ("__overwrite__" in write && Object.keys(write).length === 1) return [write.__overwrite__];
  return write.type === "__overwrite__" && "value" in write ? [write.value] : null;
}

const idOf = (message) => (message.$message?.fields ?? message).id ?? null;

function foldMessages(start, writes) {
  let messages = [...(start ?? [])];
  for (const write of writes) {
    for (const message of [write].flat()) {
      const id = idOf(message);
      const at = id === null ? -1 : messages.findLastIndex((other) => idOf(other) === id);
      if (message.$message?.name !== "RemoveMessage") messages[at < 0 ? messages.length : at] = message;
      else if (id === "__remove_all__") messages = [];
      else if (at >= 0) messages.splice(at, 1);
    }
  }
  return messages;
}

function foldFiles(start, writes) {
  const files = Object.assign({}, start, ...writes);
  return Object.fromEntries(Object.entries(files).filter(([, file]) => file !== null));
}

const REDUCERS = new Map([
  ["messages", foldMessages],
  ["files", foldFiles],
]);

function fold(reducer, { seed, writes }) {
  const last = writes.findLastIndex(overwritten);
  const [start] = last >= 0 ? overwritten(writes[last]) : [seed?.$snapshot ?? seed];
  return reducer(start, writes.slice(last + 1));
}

/** No row names a reducer. These are taken for granted where a channel has a deep agent's name. */
export function foldKnown(deltas) {
  const known = Object.keys(deltas).filter((channel) => REDUCERS.has(channel));
  return Object.fromEntries(known.map((channel) => [channel, fold(REDUCERS.get(channel), deltas[channel])]));
}
