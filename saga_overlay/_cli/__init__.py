"""The ``saga-overlay`` command."""
