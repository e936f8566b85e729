"""The orders that h5prefetch computes itself. Saved states depend on every number here."""
