"""The compact layout's format, version 1: a value as a tree of pieces. See docs/compact-layout.md."""
