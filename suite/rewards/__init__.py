"""Built-in rewards and users' plug-ins."""
