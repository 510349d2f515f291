"""From files to conversations, to tokens and masks, to ordered and packed batches."""
