names: [cut_cross_entropy]
