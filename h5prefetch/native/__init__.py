"""The compiled loops. `fuzz/` compares each with an equal in Python."""
