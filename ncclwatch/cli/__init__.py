"""The `ncclwatch` command, with a module for each subcommand."""
