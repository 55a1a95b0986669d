"""How a checkpoint becomes rows. Each layout is one folder."""
