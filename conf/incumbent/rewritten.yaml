names: [rewritten]
