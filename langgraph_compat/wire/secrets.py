"""Secrets in a checkpoint's metadata, which is never encrypted, and the digests that stand in for them.

LangGraph copies each scalar of `configurable` there. A value is a secret if its key's name or its own shape says so.
"""

import hashlib
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from langgraph_compat._util import LRUCache
from langgraph_compat.wire.records import COPIED, DELTA_COUNTERS, KEPT, OWN_MARKS, THREAD, Metadata

# What a key's name says of its value: a secret even if it is a number; a secret if it is other text; a secret if it
# is text that looks random; or nothing.
_Hint: TypeAlias = Literal["password", "secret", "if random", "none"]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# LangGraph's own keys, and those that repeat a part of the state.
_EXEMPT = _words(f"source step parents run_id writes compat_import {DELTA_COUNTERS} {COPIED} {KEPT} {THREAD}")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PLURAL = re.compile(r"(?<=\w\w[^\Wsu])s\b")
_PASSWORD = re.compile(r"pass(word|wd|phrase|code)|\b(pwd|cv[vc]|t?otp)\b|\b(pass|pw|pin( code)?)$")
_ALWAYS = re.compile(
    r"credential|\bcred\b|\bjwt\b|\b(client|api|app) ?secret|(access|refresh|auth|bearer|api) ?token"
    r"|(api|access|secret|private|signing|encryption|master|licen[cs]e|subscription|auth|aes|ssh|hmac) ?key"
    r"|\b(openai|open ai|anthropic|azure|aws|google|gemini|groq|mistral|cohere|tavily|stripe|service role) key"
)
_AT_THE_END = re.compile(
    r"(token|secret|cookie|authorization|\bo?auth|\bbearer|\bpat)( (value|header|string|str|raw))?$"
)
_SUSPECT = re.compile(r"token|secret|cookie|authorization|\bauth\b|\bkey\b|signature")
# A name that ends in one of these is about a secret, and does not hold one.
_ABOUT = _words(
    "id name type kind count limit budget usage url uri path file env var arn ref provider scheme method mode scope "
    "policy length len ttl expiry expire at version enabled required hint prefix source status owner user username"
)
# A model's tokens, and the keys of caches and tables.
_ORDINARY = re.compile(
    r"\b(max|min|num|total|input|output|prompt|completion|stop|eos|bos|pad|unk|sep) token$"
    r"|\b(first|second|last|current|next|max|num|render|review|boarding) pass$"
    r"|\b(cache|idempotency|dedup|partition|sort|primary|foreign|routing|shard|object|s|file|public|thread|"
    r"conversation|session|user|tenant|project) key$"
)
_RANDOM = re.compile(r"(?=\D*\d)(?=[^A-Za-z]*[A-Za-z])[\w+/=.~-]{20,}")
_NUMBER = re.compile(r"[\d.]{0,9}")

_SHAPE = re.compile(
    r"""(?<![\w-])(?:
        (?:sk|xai|pplx|tvly|glpat|pypi|nvapi|xapp|xox[a-z])-(?:(?:\w{1,12}-){0,3}\w{16}|(?=[a-z-]*[A-Z\d]{3})[\w-]{16})
      | (?:[sr]k_(?:live|test)|gh[pousr]|github_pat|hf|gsk|r8|npm|whsec|pcsk|lsv2_[a-z]{2}|shpat)_[A-Za-z\d]{16}
      | (?:AKIA|ASIA)[A-Z\d]{16} | AIza[\w-]{30} | ya29\.[\w-]{16} | SG\.[\w-]{16,}\.[\w-]{16} | dapi[\da-f]{32}
      | eyJ[\w-]{8,}\.[\w-]*\.                               # a JSON Web Token
      | (?i:bearer)\ (?:[\w.~+/=-]{20}|(?![a-z]+\b)[\w.~+/=-]{6})
      | (?:Basic|Token)\ (?![A-Z]?[a-z]+\b)[A-Za-z\d+/=]{12}
    )
    | PRIVATE\ KEY(?:\ BLOCK)?-----
    | ://[^\s/:@]*:(?!\d+[/?\#])[^\s@]{1,256}@               # a URL with a password
    | https?://[\w-]{20,256}@                                # a token in place of the user, as in a Sentry DSN
    | (?<!\d)\d{8,10}:AA[\w-]{30}                            # a Telegram bot's token
    | hooks\.slack\.com/services/ | discord(?:app)?\.com/api/webhooks/
    | (?i:[?&;](?:sig|key|x-amz-signature|x-goog-signature)|accountkey)=[^\s&]{16}
    """,
    re.VERBOSE,
)
# A name and its value in a query string, a connection string or JSON text.
_PAIR = re.compile(r"""(?<![\w-])([\w-]{3,40})(?:=|["']: ?(?=["']))["']?([^\s"'&;]+)""")

_PREFIX = "redacted:"
_DIGEST = re.compile(_PREFIX + "[0-9a-f]{32}")
_SALT = b"langgraph-compat metadata 1"
# A shorter secret may be a password that a person chose, so its digest is made costly to guess.
_UNGUESSABLE = 16
# By a text's hint and hash: its digest, or "" if it is no secret.
_verdicts = LRUCache[tuple[_Hint, bytes], str](4096)


@lru_cache(maxsize=4096)
def _hint(key: str) -> _Hint:
    name = _PLURAL.sub("", " ".join(_WORD.findall(key)).lower()).partition(" for ")[0]
    if name.rpartition(" ")[2] in _ABOUT or _ORDINARY.search(name):
        return "none"
    if _PASSWORD.search(name):
        return "password"
    if _ALWAYS.search(name) or _AT_THE_END.search(name):
        return "secret"
    return "if random" if _SUSPECT.search(name) else "none"


def _is_named_secret(hint: _Hint, text: str) -> bool:
    if hint == "if random":
        return bool(_RANDOM.fullmatch(text))
    return hint == "password" or (hint == "secret" and not _NUMBER.fullmatch(text))


def _is_secret(hint: _Hint, text: str) -> bool:
    if not text or _DIGEST.fullmatch(text):
        return False
    if _is_named_secret(hint, text) or _SHAPE.search(text):
        return True
    return any(_is_named_secret(_hint(name), value) for name, value in _PAIR.findall(text))


def _masked_text(hint: _Hint, text: str) -> str:
    data = text.encode(errors="surrogatepass")
    digest = hashlib.sha256(_SALT + data).digest()
    if (verdict := _verdicts.get(known := (hint, digest))) is None:
        if (is_secret := _is_secret(hint, text)) and len(data) < _UNGUESSABLE:
            digest = hashlib.scrypt(data, salt=_SALT, n=2**14, r=8, p=1)
        _verdicts.set(known, verdict := _PREFIX + digest[:16].hex() if is_secret else "")
    return verdict or text


def _masked(parent: str, key: str, value: Any, keep: Collection[str], kept: set[str]) -> Any:
    """An inner key is read with its parent's name, so that `{"api_keys": {"search": ...}}` is known for a secret."""
    if key in keep:
        if _masked(parent, key, value, (), kept) != value:
            kept.add(key)
        return value
    if isinstance(value, dict):
        return {name: _masked(key, str(name), item, keep, kept) for name, item in value.items()}
    if isinstance(value, list):
        return [_masked(parent, key, item, keep, kept) for item in value]
    hint = _hint(f"{parent} {key}")
    if isinstance(value, str):
        return _masked_text(hint, value)
    return _masked_text(hint, str(value)) if hint == "password" and type(value) is int else value


def masked(metadata: Metadata, keep: Collection[str] = ()) -> Metadata:
    """The metadata with a digest in place of each secret. Masking it again changes nothing.

    A key in `keep` stays readable. It is listed under `KEPT`, so that a reader who has no `keep` spares it too.
    """
    if isinstance(listed := metadata.get(KEPT), list):
        keep = {*keep, *map(str, listed)}
    kept: set[str] = set()
    found = {key: value if key in _EXEMPT else _masked("", key, value, keep, kept) for key, value in metadata.items()}
    if isinstance(mark := found.get(THREAD), dict) and isinstance(mark.get("metadata"), dict):
        found[THREAD] = mark | {"metadata": masked(mark["metadata"], keep)}
    return found | {KEPT: sorted(kept)} if kept else found


def masked_keys(metadata: Metadata, keep: Collection[str] = ()) -> list[str]:
    """The keys under which `masked` finds a secret."""
    after = masked(metadata, keep)
    return [key for key, value in metadata.items() if key != KEPT and after[key] is not value and after[key] != value]


def shown(metadata: Metadata, keep: Collection[str] = ()) -> Metadata:
    """For people: masked, and without this library's own marks."""
    return {key: value for key, value in masked(metadata, keep).items() if key not in OWN_MARKS}


def stored_forms(key: str, value: Any) -> tuple[Any, ...]:
    """What a filter's value may be stored as. An official saver, or `keep_metadata`, stores a secret as it is."""
    digested = masked({key: value})[key]
    return (value,) if digested == value else (value, digested)
