// A reader of every layout, written from docs/wire-format.md and the pages that it links to. It shares no code with
// this library or with LangGraph. If a test needs a fact here that the docs lack, add the fact to the docs.
import { readThread } from "./thread.mjs";
import { Encrypted, isMap, mapValues } from "./values.mjs";

function cell(stored) {
  if (!isMap(stored)) return stored;
  if ("jsonb" in stored) return stored.jsonb;
  const byte = (_, hex) => String.fromCharCode(parseInt(hex, 16));
  return Buffer.from(stored.bytes.replace(/%(..)/g, byte), "latin1");
}

/** Takes rows by table, in the goldens' form, and gives each thread by id. */
export function readDatabase(rows) {
  const tables = mapValues(rows, (table) => table.map((row) => mapValues(row, cell)));
  const ids = new Set(Object.values(tables).flatMap((table) => table.flatMap((row) => row.thread_id ?? [])));
  const read = (id) => {
    try {
      return readThread(mapValues(tables, (table) => table.filter((row) => row.thread_id === id)));
    } catch (error) {
      return error instanceof Encrypted ? { encrypted: true } : { failure: error.stack };
    }
  };
  return Object.fromEntries([...ids].map((id) => [id, read(id)]));
}
