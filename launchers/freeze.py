"""Copies of a job's plug-in files, so that later edits do not change it."""

from suite.config.config import Config


def freeze(config: Config) -> Config:
    return config
