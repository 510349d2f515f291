"""Users' code: one way to load and call it, and one pool of processes to run it in."""
