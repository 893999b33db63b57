"""The public signatures, each a thin adapter that builds a request."""
