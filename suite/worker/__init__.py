"""A worker's process, and the roles that it hosts."""
