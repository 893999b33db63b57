struct __nv_bfloat16 {};
