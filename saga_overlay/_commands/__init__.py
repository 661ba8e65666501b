"""Runs a command on the files as a change set shows them, and stages what it changes."""
