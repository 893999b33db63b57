"""Loss functions, as modules."""
