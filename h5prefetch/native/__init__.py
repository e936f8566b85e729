"""The compiled loops, each beside its Python equal."""
