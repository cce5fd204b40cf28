"""How a call's arguments are read, and how its batch is split."""
