"""One module for each command. `app.py` has their help, and calls each module's `run`."""
