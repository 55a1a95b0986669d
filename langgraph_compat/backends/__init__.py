"""One package for each database. No other code knows which database it has."""
