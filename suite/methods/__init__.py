"""A user's method: the advantages, loss, filter, curriculum or whole recipe in their own file."""
