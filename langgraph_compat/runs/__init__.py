"""One run at a time on a thread. docs/runs.md describes the behaviour."""
