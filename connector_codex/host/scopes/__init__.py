"""The scopes that are in memory: `runner` gives each a task, and `crew` names its parts."""
