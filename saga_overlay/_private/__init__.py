"""Drafts and keys. Both are private entries: files of the library's own, in the same store.

A transaction claims, journals and compensates them like any other file, so they change in the same
instant as the user's files do.
"""
