name: mla_decode
