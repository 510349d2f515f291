"""What a recipe may call: the models, sampling and rewards."""
