"""Random programs over random files, through a real daemon, with h5py as the reference.

Each module has a table to extend: `places.PLACES`, `files.TYPES` and `files.FILTERS`,
`fields.KINDS`, `service.SETTINGS`, `loops.ORDERS` and `programs.STEPS`.
"""
