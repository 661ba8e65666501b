"""The ``saga-overlay`` command, which ``python -m saga_overlay`` runs too."""

import gc


def main() -> None:
    """Modules are no garbage. To search them for it, on import and at exit, takes 0.1 s."""
    gc.disable()
    from saga_overlay._cli import main as program

    gc.freeze()
    gc.enable()
    try:
        program.main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
