"""The libraries for Windows and Arm, run from Linux under Wine and QEMU."""
