names: [flash_attn]
