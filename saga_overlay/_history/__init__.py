"""Reads and reverses what is committed: history, undo, snapshots and garbage collection."""
