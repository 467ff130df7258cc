"""From flags, variables and files to settings."""
