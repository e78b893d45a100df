name: ragged_prefill
