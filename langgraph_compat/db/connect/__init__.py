"""From what the user passed as a database to a `Connection`, for sync and async callers."""
