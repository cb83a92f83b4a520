"""From log files, as people save them, to episodes."""
