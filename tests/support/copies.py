"""What the tests of copy share."""

OTHER = {"postgres": "sqlite", "sqlite": "postgres"}
WRITES = {"postgres": "checkpoint_writes", "sqlite": "writes"}
