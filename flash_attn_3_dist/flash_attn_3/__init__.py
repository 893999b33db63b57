"""FlashAttention-3's interface, as an adapter over `flash_attn`."""

# The level of the interface. The release is in the package's metadata.
__version__ = "3.0.0"
