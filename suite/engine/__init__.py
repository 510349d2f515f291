"""Training and scoring on Megatron-Core. No other package imports it."""
