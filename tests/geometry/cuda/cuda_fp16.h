struct __half {};
