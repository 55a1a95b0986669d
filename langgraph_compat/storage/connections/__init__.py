"""From what the user passed as a database to a `Link`, for sync and async callers."""
