"""A request's way to a backend: autograd, the operators, DTensors and remembered calls."""
