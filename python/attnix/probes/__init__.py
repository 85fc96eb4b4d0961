"""Asking a Python about itself and its torch, for the finder and the doctor."""
