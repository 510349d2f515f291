"""Calls from the controller to its workers."""
