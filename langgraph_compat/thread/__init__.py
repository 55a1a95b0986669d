"""What happened in a thread, as plain JSON. None of the application's classes or graphs is needed."""
