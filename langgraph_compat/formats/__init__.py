"""Other runtimes' files."""
