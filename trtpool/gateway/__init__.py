"""The Open Inference Protocol (KServe v2) over HTTP and gRPC, in front of a pool.

`service` is the protocol itself. `rest` and `rpc` translate its two wire formats, and `process` runs
both in one process, of which the supervisor starts several through `launch`.
"""
