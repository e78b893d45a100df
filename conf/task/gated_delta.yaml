name: gated_delta
