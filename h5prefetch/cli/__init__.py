"""The `h5prefetch` and `h5prefetchd` commands."""
