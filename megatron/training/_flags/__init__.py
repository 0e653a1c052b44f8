"""The trainer's flags, beyond those that the library's own configs declare."""
