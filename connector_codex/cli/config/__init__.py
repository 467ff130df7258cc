"""Reading flags, variables and files, and combining them into settings."""
