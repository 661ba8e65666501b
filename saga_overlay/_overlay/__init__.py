"""Reads a tree of files and works out how a store differs from it."""
