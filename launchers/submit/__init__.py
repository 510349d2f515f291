"""A run as a job: planning it, freezing it, queueing it, and keeping it going."""
