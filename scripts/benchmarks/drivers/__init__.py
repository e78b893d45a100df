"""Each module is one benchmark. Its `main` takes the words that follow its name."""
