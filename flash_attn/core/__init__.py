"""What a call is: the request, its checks, and what is needed of torch. The lowest layer."""
