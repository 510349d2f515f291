"""Tools and environments, and an episode's dialogue with them."""
