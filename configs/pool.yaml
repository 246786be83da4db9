# A file to copy and edit. Only `models` is required; docs/config.md has every key.
# Paths are relative to this file. scripts/quickstart.sh downloads the model named here.
#
#   trtpool serve --config configs/pool.yaml

# listen: tcp://127.0.0.1:5555         # default: a private socket, which PoolClient() finds
devices: auto                          # every visible GPU, or the CPU if there is none; or [0, 1]; or cpu
workers_per_device: 1
# http: 127.0.0.1:8000                 # KServe v2, /metrics and health; needs the gateway extra
# grpc: 127.0.0.1:8001
log: plain                             # or json

models:
  minilm:
    path: minilm/onnx/model.onnx       # built once and cached; or a ready .plan, .engine or .trt
    precision: fp16                    # default: the model's own
    shapes:                            # for dynamic dimensions other than the batch
      input_ids: {min: [1, 1], opt: [32, 128], max: [64, 256]}

  # faces:
  #   path: faces.onnx
  #   max_batch: 32
  #   image: {mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}   # takes JPEGs, paths or OpenCV arrays
