names: [eager, compile, max_autotune, library, autocast, rewritten, libraries]
