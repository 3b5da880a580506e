"""What kernels run on: the driver, compilers, programs, graphs and process groups."""
