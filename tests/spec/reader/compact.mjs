// A compact value to the tag and bytes that the python layout would hold: docs/compact-layout.md.
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";

import { zstd } from "./packages.mjs";
import { Encrypted, unpack } from "./values.mjs";

const sha256 = (bytes) => createHash("sha256").update(bytes).digest();

const DICTIONARY = readFileSync(new URL("../../../langgraph_compat/wire/compact-2.dict", import.meta.url));
if (sha256(DICTIONARY).toString("hex") !== "0dcce76ad5ff81d3576111490fe768f7e407126b359cc54b4049a1277222fee4") {
  throw new Error("the dictionary is not the documented one");
}
const context = zstd.createDCtx();

export function content(frame) {
  const data = frame.subarray(1);
  if (frame[0] === 0) return data;
  if (frame[0] === 1) return zstd.decompress(data);
  if (frame[0] === 2) return zstd.decompressUsingDict(context, data, DICTIONARY);
  throw new Error(`unknown frame ${frame[0]}`);
}

const split = (ids, width) =>
  Array.from({ length: ids.length / width }, (_, at) => Buffer.from(ids.subarray(at * width, (at + 1) * width)));

function checked(bytes, hash) {
  if (!sha256(bytes).subarray(0, 16).equals(hash)) throw new Error("a piece's hash differs");
  return bytes;
}

function leaves2(ids, piece) {
  return split(ids, 17).flatMap((id) =>
    id[0] === 0 ? [checked(content(piece(id)), id.subarray(1))] : leaves2(checked(piece(id), id.subarray(1)), piece),
  );
}

// Node has no BLAKE2b of 16 bytes, so inner pieces of format 1 are checked only through their leaves and the size.
function leaves1(ids, height, piece) {
  return split(ids, 16).flatMap((id) =>
    height === 0 ? [checked(content(piece(id)), id)] : leaves1(piece(id), height - 1, piece),
  );
}

/** `piece` gives the `data` of a piece id. Any other type than a compact one passes through. */
export function expand(type, bytes, piece) {
  if (type !== "compact-1" && type !== "compact-2") return [type, bytes];
  const [tag, ...head] = unpack(bytes);
  if (head.length === 1) return [tag, content(head[0])];
  const [size, prefix, ...tree] = head;
  const [height, ids, cipher] = type === "compact-1" ? tree : [null, ...tree];
  if (cipher != null) throw new Encrypted(cipher);
  const whole = Buffer.concat([prefix, ...(height === null ? leaves2(ids, piece) : leaves1(ids, height, piece))]);
  if (whole.length !== size) throw new Error("a value's size differs");
  return [tag, whole];
}
