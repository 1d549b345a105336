"""Programs that run in a Python peer's own interpreter. They import nothing from outside here."""
