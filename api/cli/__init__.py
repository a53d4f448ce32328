"""The command line. Each command imports what it needs, so that the quick ones start quickly."""
