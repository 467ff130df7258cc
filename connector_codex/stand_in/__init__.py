"""A stand-in for the model, for trying the peer with no account."""
