"""Workers, the calls to them, their devices, and the groups between pools."""
