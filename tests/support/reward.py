def varied(completion_ids, **_):
    """A reward that differs within almost every group."""
    return [sum(ids) % 7 / 7 for ids in completion_ids]
