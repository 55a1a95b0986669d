"""What to do about each database error, by its SQLSTATE or SQLite result code."""

import re

TLS = "tls"
BAD_OPTION = "option"
WRONG_ROLE_OF_SERVER = "standby"
HOST_RULE = "pg_hba"
NO_BLOCKS = "transaction blocks not allowed"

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
    NO_BLOCKS: NO_BLOCKS,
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


def is_permanent(text: str) -> bool:
    """Whether trying again cannot help."""
    codes = [(host, _code(words)) for host, words in attempts(text)]
    refusing = {host for host, found in codes if found not in _PASSING}
    by_cluster = any(found not in (*_PASSING, *_OF_ONE_HOST) for _, found in codes)
    return by_cluster or refusing == {host for host, _ in codes}


# Codes of our own, for what a driver or a pool reports without one.
POOL_BUSY = "pool busy"
LENT_POOL_BUSY = "psycopg pool busy"
POOL_QUEUE_FULL = "pool queue full"
POOL_CLOSED = "pool closed"
CLOSED = "closed"
IN_USE = "in use"
WRONG_THREAD = "wrong thread"
COMMAND_TIMEOUT = "command timeout"
UNREACHABLE = "08"
CHANGED_WHILE_READ = "this process may not write the file, and could not read it beside its writer"

_READ_ONLY = "The database is read-only. Connect to the primary, or make the file and its folder writable."
_DISK_FULL = "Free some disk space and repeat the call; stored threads are whole."
_NO_TABLE = "A table is missing. Run `langgraph-compat migrate`, or check `schema=` and the search path."
_UNREACHABLE = "Check that the database is up and open, and the address."
_POOLER = (
    "Behind PgBouncer, pass the URL, or connect with prepare_threshold=None (psycopg) or a "
    "prepared_statement_name_func (asyncpg)."
)
_RULE = "A constraint or a trigger on the checkpoint tables rejected the row. Change that rule, or what is stored."
_BAD_OPTION = "Correct that option in the connection's settings."
_BACKUP = "The database is damaged. Restore it from a backup."
_SHARED_MEMORY = "Reading needs the file's -wal and -shm files. Make them and their folder writable for this user."
_UNKNOWN = "The driver's error is the cause of this one, and has the details."

# A whole code is looked up first, then its class.
_FIXES = {
    UNREACHABLE: _UNREACHABLE,
    "0A000": "The server or its pooler does not support this. If a table has just changed, repeat the call.",
    "22": "Postgres cannot take a value or a setting as given. Check the ids, and settings that policies read.",
    "23": _RULE,
    "25001": "This cannot run inside a transaction. Commit first, or connect with autocommit.",
    "25006": _READ_ONLY,
    "25P02": "Roll back the connection's failed transaction first.",
    "25P03": "The transaction sat idle for longer than `idle_in_transaction_session_timeout`. Repeat the call.",
    "25P04": "Raise `transaction_timeout` for this role or connection, or repeat the call at a quieter time.",
    "26000": _POOLER,
    "28": "Check the user name, that the role has LOGIN, and the server's pg_hba.conf.",
    "28P01": "Check the user name and the password.",
    "3D000": "Check the database's name, or create the database.",
    "3F000": "Pass `schema=`, or set `search_path` to a schema that exists and on which this role has USAGE.",
    "40": "The transaction lost to another one and was rolled back. Repeat it.",
    "42501": "Grant this role the right that the message names, or use a role that has it.",
    "42703": "A column is missing. Run `langgraph-compat migrate`, and check the tables' triggers and policies.",
    "42704": "Define the setting or object that the message names, or correct its name.",
    "42P01": _NO_TABLE,
    "42P05": _POOLER,
    "42P10": "A checkpoint table has lost its primary key. Restore it.",
    "53100": _DISK_FULL,
    "53200": "The server is out of memory. Use shorter transactions, or raise the limit that its log names.",
    "53300": "The server has no free connection. Lower `pool_size`, or raise the server's or the role's limit.",
    "53400": "Raise the server's limit that the message names.",
    "54": "Use a shorter id, or store a smaller value.",
    "55P03": "Another session holds a lock on the checkpoint tables. End its transaction, or raise `lock_timeout`.",
    "57014": "The statement was cancelled. If it timed out, raise `statement_timeout`, or look for what held it up.",
    "57P03": "The server is starting, stopping or recovering. Repeat the call once it accepts connections.",
    "57P05": "The server closed the idle connection. Reconnect, or raise `idle_session_timeout`.",
    "57": "The server ended the session. Reconnect once it accepts connections, and repeat the call.",
    "58": "Check the server's disk and its log.",
    "P0": _RULE,
    "XX001": _BACKUP,
    "XX002": "An index is damaged. Run REINDEX on the checkpoint tables.",
    "SQLITE_AUTH": "The connection's authorizer denied the statement. Let it allow the checkpoint tables.",
    "SQLITE_BUSY": "Another writer holds the file. Let it finish, or raise `busy_timeout`.",
    "SQLITE_BUSY_SNAPSHOT": "The connection's open transaction began before another's write. End it, and repeat.",
    "SQLITE_CANTOPEN": "Check the path and the permissions of the file and its folder.",
    "SQLITE_CONSTRAINT": _RULE,
    "SQLITE_CORRUPT": "Restore the file from a backup.",
    "SQLITE_FULL": _DISK_FULL,
    "SQLITE_INTERRUPT": "The connection's interrupt() or progress handler stopped the statement. Repeat the call.",
    "SQLITE_IOERR": "Check the disk and its free space, then repeat the call.",
    "SQLITE_LOCKED": "An unfinished statement on this connection or its shared cache holds the table. Finish it.",
    "SQLITE_NOTADB": "Check the path: this file is not a SQLite database.",
    "SQLITE_PERM": "Check the permissions of the file and its folder.",
    "SQLITE_READONLY": _READ_ONLY,
    "SQLITE_READONLY_CANTINIT": _SHARED_MEMORY,
    "SQLITE_READONLY_DBMOVED": "The file was moved or deleted while it was open. Open it again.",
    "SQLITE_READONLY_RECOVERY": _SHARED_MEMORY,
    "SQLITE_TOOBIG": "Store a smaller value.",
    POOL_BUSY: "Raise `pool_size`, or look for a stuck transaction.",
    LENT_POOL_BUSY: (
        "The pool had no free connection. Raise its `max_size` or `timeout`, or look for code that keeps its "
        "connections. If it could open none, the psycopg.pool log says why."
    ),
    CHANGED_WHILE_READ: "Repeat the call, read a copy, or let this user write the file and its folder.",
    POOL_QUEUE_FULL: "Raise the pool's `max_waiting` or `max_size`.",
    POOL_CLOSED: "Open the pool before the saver's first call, and close it after the last.",
    CLOSED: "Keep the connection open while the saver is in use, or give the saver a new one.",
    IN_USE: "Other code is using the connection at the same time. Give the saver its own, or a pool.",
    WRONG_THREAD: "LangGraph saves from other threads: connect with check_same_thread=False.",
    COMMAND_TIMEOUT: "Raise asyncpg's `command_timeout`, or look for what held the statement up.",
    BAD_OPTION: _BAD_OPTION,
    HOST_RULE: "Allow this user, database and client address in the server's pg_hba.conf.",
    NO_BLOCKS: (
        "PgBouncer is in statement mode, where it hangs up on a transaction. Pass the URL, or a psycopg connection or "
        "pool with autocommit=True, and begin no transaction on it. Or set `pool_mode = transaction`."
    ),
    TLS: "Check `sslmode` and the certificates against the server's TLS settings.",
    WRONG_ROLE_OF_SERVER: (
        "No host that answered suits `target_session_attrs`, which is `primary` for several hosts unless it is "
        "set. List one that does, or set it to `any` to read from a standby that may be behind."
    ),
}
# The saver's own options do not reach a connection, pool or engine that the application made.
_LENT_FIXES = {
    "53300": "The server has no free connection. Use a smaller pool, or raise the server's or the role's limit.",
    "SQLITE_BUSY": (
        "Another writer holds the file. Let it finish, or raise the `timeout` that the connection is opened with "
        "(for an engine, in `connect_args`)."
    ),
    POOL_BUSY: "Raise the engine's `max_overflow` or `pool_timeout`, or look for code that keeps its connections.",
}
# Where one code covers several causes, the message tells them apart.
_BY_WORDS = {
    "42501": {
        "row-level security": (
            "A row-level security policy rejects this for the current role. Check the policy, and the role or "
            "tenant setting that it reads."
        ),
        "for schema": "Grant this role USAGE on the schema, and CREATE if it is to make the tables.",
        "for database": "Grant this role CONNECT on the database, and CREATE if it is to make the schema.",
        "must be owner": "Only the tables' owner may do this. Connect as that role.",
        "for table": "Grant this role SELECT, INSERT, UPDATE and DELETE on the checkpoint tables.",
    },
    "53200": {"shared memory": "Commit more often, or raise the server's `max_locks_per_transaction`."},
    "55000": {"accepting connections": "Run ALTER DATABASE ... ALLOW_CONNECTIONS true, or use another database."},
    "SQLITE_ERROR": {
        "no such table": "A table is missing. Run `langgraph-compat migrate`, or check the path.",
        "within a transaction": "This cannot run inside a transaction. Commit the connection's first.",
    },
}


def fix_for(code: str, reason: str, lent: bool) -> str:
    for words, fix in _BY_WORDS.get(code, {}).items():
        if words in reason:
            return fix
    fixes = _FIXES | _LENT_FIXES if lent else _FIXES
    family = "_".join(code.split("_")[:2]) if code.startswith("SQLITE_") else code[:2]
    return fixes.get(code) or fixes.get(family, _UNKNOWN)
