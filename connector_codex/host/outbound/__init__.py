"""The way out: replies to requests, and what a turn asks of teammates and operators."""
