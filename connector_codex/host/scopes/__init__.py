"""The scopes that are in memory. Start with `scope`, which builds the other parts for each."""
