"""`flash-attn doctor`: gather facts, diagnose them, show both."""
