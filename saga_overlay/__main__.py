"""``python -m saga_overlay`` is the ``saga-overlay`` command."""

from saga_overlay._cli.main import main

if __name__ == "__main__":
    main()
