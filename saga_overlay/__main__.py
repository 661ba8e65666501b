"""The ``saga-overlay`` command, which ``python -m saga_overlay`` runs too."""

import gc


def main() -> None:
    """Spares the collector our modules. A user's come later: their files must close at exit."""
    gc.disable()
    from saga_overlay._cli import main as program

    gc.freeze()
    gc.enable()
    program.main()


if __name__ == "__main__":
    main()
