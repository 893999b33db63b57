"""Modules that models build on."""
