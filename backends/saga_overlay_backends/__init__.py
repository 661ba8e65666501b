"""The backends that ship with saga-overlay."""
