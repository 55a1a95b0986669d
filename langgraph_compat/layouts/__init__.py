"""How live values are encoded for a backend: plainly in `encoder`, or in `compact` or `js`."""
