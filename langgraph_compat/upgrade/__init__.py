"""Readers and repairs for what earlier releases stored. They stay for as long as such data may exist."""
