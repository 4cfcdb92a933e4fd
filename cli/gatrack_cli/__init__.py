"""The `gatrack` command: one module per subcommand, each with a `command`."""
