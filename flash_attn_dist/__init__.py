"""Builds, releases, fetches and diagnoses flash-attn. Never imports torch or flash_attn."""

INTERFACE_VERSION = "2.8.3"
RELEASE = "0.1.0"
VERSION = f"{INTERFACE_VERSION}+{RELEASE}"
