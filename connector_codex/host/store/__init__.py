"""The journal. All SQL is here, and each table has one writer."""
