names: [flashinfer]
