"""The rules of the protocol, as functions of plain data. Nothing here does I/O."""
