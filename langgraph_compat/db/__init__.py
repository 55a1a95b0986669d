"""Records to tables and back. Each operation is a plain function over a `Connection`."""
