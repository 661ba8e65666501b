"""Patches: ``parsing`` reads one, ``fitting`` finds its places in a file, ``staging`` stages it."""
