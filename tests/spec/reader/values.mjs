// A type tag and bytes to a value: "Values" in docs/wire-format.md.
//
// What JSON lacks becomes an object with one key: $bytes, $int, $float, $map, $set, $message, $object, $numpy,
// $snapshot, $transcript, $undefined or $pickle.
import { msgpack } from "./packages.mjs";

export class Encrypted extends Error {}

export const isMap = (value) => value?.constructor === Object;
export const mapValues = (map, convert) =>
  Object.fromEntries(Object.entries(map).map(([key, value]) => [key, convert(value, key)]));
const bytesValue = (bytes) => ({ $bytes: Buffer.from(bytes).toString("base64") });

/** For containers and heads, whose keys are strings and whose binary parts are needed as bytes. */
export const unpack = (bytes) => msgpack.decode(bytes);

function fromPairs(pairs) {
  const isPlain = pairs.every(([key]) => typeof key === "string" && !(pairs.length === 1 && key.startsWith("$")));
  return isPlain ? Object.fromEntries(pairs) : { $map: pairs };
}

export function fromMsgpack(bytes) {
  // Keys can be any value, so each passes through the decoder's objects as JSON text. The space keeps their order.
  const mapKeyConverter = (key) => ` ${JSON.stringify(tagged(key))}`;
  const extensionCodec = { decode: (data, code) => new msgpack.ExtData(code, data) };
  return tagged(msgpack.decode(bytes, { mapKeyConverter, extensionCodec, useBigInt64: true }));
}

function tagged(item) {
  if (item instanceof msgpack.ExtData) return extension(item.type, fromMsgpack(item.data));
  if (item instanceof Uint8Array) return bytesValue(item);
  if (Array.isArray(item)) return item.map(tagged);
  if (isMap(item)) return fromPairs(Object.entries(item).map(([key, value]) => [JSON.parse(key), tagged(value)]));
  if (typeof item === "bigint") return Number.isSafeInteger(Number(item)) ? Number(item) : { $int: String(item) };
  if (Object.is(item, -0)) return { $float: "-0.0" };
  return typeof item === "number" && !Number.isFinite(item) ? { $float: String(item) } : item;
}

function extension(code, payload) {
  if (code === 6) return { $numpy: payload };
  if (code === 7) return { $snapshot: payload };
  if (code === 8) return { $transcript: payload };
  const [module, name, data, method] = payload;
  if (code === 0) return pythonObject(module, name, { args: [data] });
  if (code === 1) return pythonObject(module, name, { args: data });
  if (code === 3) return pythonObject(module, name, { args: [data], method });
  if ([2, 4, 5].includes(code)) return pythonObject(module, name, { kwargs: data });
  throw new Error(`unknown extension ${code}`);
}

function pythonObject(module, name, { args = [], kwargs = {}, method = null }) {
  if (module.startsWith("langchain_core.messages")) return { $message: { name, fields: kwargs } };
  return { $object: { module, name, args, kwargs, method } };
}

/** Takes what `JSON.parse` gave. */
function fromJson(item) {
  if (Array.isArray(item)) return item.map(fromJson);
  if (!isMap(item)) return item;
  if ("__lc_escaped__" in item && Object.keys(item).length === 1) return item.__lc_escaped__;
  if (item.lc === 2 && item.type === "undefined") return { $undefined: true };
  if (item.lc === 2 && item.type === "delta_snapshot") return { $snapshot: fromJson(item.value) };
  if (item.type === "constructor" && [1, 2].includes(item.lc)) {
    const [module, name] = [item.id.slice(0, -1).join("."), item.id.at(-1)];
    const [args, kwargs] = [fromJson(item.args ?? []), fromJson(item.kwargs ?? {})];
    if (item.lc === 1 && item.id.at(-2) === "messages") return { $message: { name, fields: kwargs } };
    if (!module && name === "Set") return { $set: args[0] };
    if (!module && name === "Map") return { $map: args[0] };
    if (!module && name === "Uint8Array") return bytesValue(args[0]);
    return pythonObject(module, name, { args, kwargs, method: item.method });
  }
  return fromPairs(Object.entries(item).map(([key, value]) => [key, fromJson(value)]));
}

export function decode(tag, bytes) {
  if (tag.includes("+")) throw new Encrypted(tag);
  if (tag === "msgpack") return fromMsgpack(bytes);
  if (tag === "json") return fromJson(JSON.parse(Buffer.from(bytes).toString()));
  if (tag === "null") return null;
  if (tag === "bytes" || tag === "bytearray") return bytesValue(bytes);
  if (tag === "pickle") return { $pickle: bytesValue(bytes) };
  throw new Error(`unknown type ${tag}`);
}
