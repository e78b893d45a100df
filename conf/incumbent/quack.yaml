names: [quack]
