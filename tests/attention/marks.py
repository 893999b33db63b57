"""Picks the few cases that run under compute-sanitizer, where each is slow."""

import pytest


def sampled(values, *chosen):
    """Parameter values, of which the chosen ones carry the `sanitize` mark."""
    return [pytest.param(x, marks=pytest.mark.sanitize) if x in chosen else x for x in values]
