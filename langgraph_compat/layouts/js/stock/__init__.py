"""The prebuilt agents, whose Python and JS versions store the same run under different names and shapes."""
