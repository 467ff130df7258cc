"""What shows a scope's work to those who watch it. None of it can change an outcome."""
