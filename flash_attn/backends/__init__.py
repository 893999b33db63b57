"""The families of kernels. `interface` says what each provides."""
