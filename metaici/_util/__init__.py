"""General helpers for files, threads, progress bars and numerical differences, which know nothing of plants."""
