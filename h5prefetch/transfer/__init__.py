"""Carries out planned jobs: moves values between chunks, the cache and slots."""
