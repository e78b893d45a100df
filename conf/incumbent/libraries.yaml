names: [libraries]
