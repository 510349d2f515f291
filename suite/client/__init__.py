"""What a recipe may call.

The verbs are those of `run.Run` and of the models that it holds. They give the records of `batches`, and `evaluation`
makes validation metrics from those. The other modules, and all names with an underscore, are internal.
"""
