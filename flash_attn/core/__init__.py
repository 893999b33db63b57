"""The one path that every interface takes: request, checks, autograd, backend."""
