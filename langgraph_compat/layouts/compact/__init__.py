"""Values as trees of shared pieces. See docs/compact-layout.md."""
