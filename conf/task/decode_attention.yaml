name: decode_attention
