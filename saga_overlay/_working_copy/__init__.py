"""A source of changes: a private copy of some files, for code that needs real paths."""
