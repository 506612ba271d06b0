"""The four mainloops that multiply activations by weights. The linear and MoE kernels are built on them.

| Mainloop    | For                                  | Device code       | Its config     |
|-------------|--------------------------------------|-------------------|----------------|
| GEMV        | One token at a time, on FP32 units   | `gemv.cuh`        | `config.py`    |
| Skinny GEMM | A few tokens, on the tensor cores    | `skinny_gemm.cuh` | `config.py`    |
| GEMM        | Many tokens, on the tensor cores     | `gemm.cuh`        | `gemm.py`      |
| SIMT GEMM   | Many tokens, without tensor cores    | `simt_gemm.cuh`   | `simt_gemm.py` |

A weight is [N, K]: it has N rows, one for each output, of K elements.
"""
