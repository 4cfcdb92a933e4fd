"""The subcommands, and the parts that they share."""
