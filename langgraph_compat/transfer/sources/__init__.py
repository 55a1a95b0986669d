"""Sources of a copy that are not our tables: other savers, and tables of another shape."""
