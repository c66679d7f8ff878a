"""The trainer and the parts of its step."""
