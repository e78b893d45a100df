name: linear_cross_entropy
