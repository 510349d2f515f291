"""The two kinds of failure that users see as a message instead of a traceback."""


class ConfigError(Exception):
    """The config, the data or the model cannot be used as given. The command exits with status 2."""


class RunError(Exception):
    """The run failed after it had started. The command exits with status 1."""
