"""transformers' own modules, run on packed rows. Code here is per kind of block, never per family."""
