# The cheap ones first.
names: [library, rewritten, eager, compile, autocast, max_autotune, libraries]
until_t4: true
