"""The families of kernels. `selection.Backend` says what each provides."""
