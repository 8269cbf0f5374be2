"""Addresses, tokens and TLS, for the control plane and the worker alike."""
