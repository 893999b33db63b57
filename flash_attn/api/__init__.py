"""FlashAttention-2's signatures, each a thin adapter that builds a request."""
