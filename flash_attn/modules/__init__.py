"""The layers of a transformer block, as modules."""
