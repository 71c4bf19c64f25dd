"""The commands. All wiring between the other packages happens here."""
