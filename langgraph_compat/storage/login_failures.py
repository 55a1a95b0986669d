"""Why a Postgres login failed. libpq gives no SQLSTATE for that, only text, so the text is given one here."""

import re

TLS = "tls"
BAD_OPTION = "option"
WRONG_ROLE_OF_SERVER = "standby"
HOST_RULE = "pg_hba"

# The first match counts. Unknown words, such as a translated server's, get no code and so are retried.
_WORDS = {
    "57P03": r"the database system is",
    "53300": r"too many (clients|connections)|remaining connection slots|no more connections allowed",
    "28P01": r"authentication failed|no password|wrong password|password is wrong",
    HOST_RULE: r"pg_hba\.conf|failed: Permission denied",
    "28000": r'not permitted to log in|role ".*" does not exist|no such user|user not found|no PostgreSQL user name',
    "3D000": r'database ".*" does not exist|no such database',
    "55000": r"is not currently accepting connections",
    "42501": r"permission denied",
    TLS: r"does not support SSL|rejected SSL upgrade|certificate|private key file|SSL (is )?required|weak sslmode",
    BAD_OPTION: (
        r"unrecognized configuration parameter|invalid value for parameter|invalid command-line argument"
        r"|requires a (\w+ )?value|outside the valid range|cannot be (changed|set)|unsupported startup parameter"
        r"|invalid \w+ (value|number)|bad value for|could not match \d+|service (file )?\".*\" not found"
        r"|could not parse network address|channel binding|authentication method|socket path .* is too long"
    ),
    WRONG_ROLE_OF_SERVER: r"hot standby mode|session is (not )?read-only|target attribute requirement",
}
_PASSING = ("", "57P03", "53300", WRONG_ROLE_OF_SERVER)
# Another host of the same cluster can differ in these, but not in its roles, passwords and databases.
_OF_ONE_HOST = (HOST_RULE, TLS)
_ATTEMPT = re.compile(r"^- host: (.*?), port: (.*?), hostaddr: (.*?): ", re.MULTILINE)


def attempts(text: str) -> list[tuple[str, str]]:
    """Each host that psycopg tried, with its error. The host is empty if the text lists none."""
    _, *parts = _ATTEMPT.split(text)
    found = []
    for host, port, address, words in zip(*[iter(parts)] * 4, strict=True):
        place = (name.strip("'") for name in (address if host == "None" else host, port) if name != "None")
        found.append((":".join(place), words.strip()))
    return found or [("", text)]


def _code(words: str) -> str:
    return next((code for code, pattern in _WORDS.items() if re.search(pattern, words)), "")


def code(text: str) -> str:
    """The most telling code among the hosts' errors. Empty if no host answered."""
    codes = [found for _, words in attempts(text) if (found := _code(words))]
    if lasting := [found for found in codes if found not in _PASSING]:
        return lasting[0]
    return next((found for found in codes if found != WRONG_ROLE_OF_SERVER), codes[0] if codes else "")


def standbys(text: str) -> int:
    """How many hosts were passed over for being standbys."""
    return len({host for host, words in attempts(text) if _code(words) == WRONG_ROLE_OF_SERVER})


def is_for_good(text: str) -> bool:
    """Whether trying again cannot help."""
    codes = [(host, _code(words)) for host, words in attempts(text)]
    refusing = {host for host, found in codes if found not in _PASSING}
    by_cluster = any(found not in (*_PASSING, *_OF_ONE_HOST) for _, found in codes)
    return by_cluster or refusing == {host for host, _ in codes}
