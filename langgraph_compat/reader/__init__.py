"""Stored rows to records, whichever layout wrote them. No user class is needed."""
