"""A tenant's view of its own cache: what is where, reading and writing it, explaining a miss."""
