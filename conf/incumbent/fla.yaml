names: [fla]
