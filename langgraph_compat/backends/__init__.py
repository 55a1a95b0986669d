"""One package for each database. docs/architecture.md lists what else a new one needs."""
