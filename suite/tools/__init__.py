"""Tools and environments: what answers the model between its turns."""
