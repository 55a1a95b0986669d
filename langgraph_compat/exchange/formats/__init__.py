"""The checkpoint files of neighbouring runtimes, to threads and back. All of it works on inert values."""
