"""A module for each command. `add_command` imports nothing heavy, so that `--help` is quick."""
