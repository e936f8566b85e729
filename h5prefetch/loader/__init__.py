"""`Loader`: sends plans, takes slots, makes batches and runs transforms."""
