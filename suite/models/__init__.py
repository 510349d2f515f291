"""What a model's config.json means, without torch."""
