"""What each subcommand and experiment script runs. Only `options` loads without torch."""
