"""Values that the official Postgres saver keeps in a checkpoint's JSON, and so stores anew with each checkpoint."""

from typing import Any

from xxhash import xxh3_128_digest

PRIMITIVES = type(None), str, int, float


def fingerprint(primitive: Any) -> tuple[type, bytes]:
    """Unlike `==`, it tells 1 from True and 0.0 from -0.0."""
    text = primitive if isinstance(primitive, str) else repr(primitive)
    return type(primitive), xxh3_128_digest(str.encode(text, errors="surrogatepass"))
