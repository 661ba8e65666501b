"""The objects that users hold: stores, transactions and their files."""
