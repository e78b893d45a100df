name: add_rmsnorm
