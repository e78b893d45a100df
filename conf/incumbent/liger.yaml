names: [liger]
