name: layernorm
