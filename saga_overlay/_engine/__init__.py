"""Runs the protocol against a backend."""
