// All that the reader takes from outside: MessagePack and Zstandard, from the tests' npm packages.
import { createRequire } from "node:module";

const require = createRequire(new URL("../../js/", import.meta.url));

export const msgpack = require("@msgpack/msgpack");
export const zstd = require("@bokuweb/zstd-wasm");
await zstd.init();
