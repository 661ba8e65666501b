"""Staged changes, and the reads that they rest on.

A new way of changing files is a function that takes a ``ChangeSet``; see ``change_set.py``.
"""
