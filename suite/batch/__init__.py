"""Groups of sequences, their order, and their packing into microbatches."""
