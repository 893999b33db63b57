"""Finds the wheel of a release that fits this machine, and brings it into the cache, verified."""
