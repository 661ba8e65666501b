"""Threads, cancellation, progress, and the bridge from blocking code."""
