# Tokens in, a vector for each token out. scripts/quickstart.sh downloads the model and uses this file.
#
#   hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx --local-dir configs/minilm
#   trtpool serve --config configs/text.yaml
models:
  minilm:
    path: minilm/onnx/model.onnx
    precision: fp16                    # on a GPU; the CPU runs the file as it is
    shapes:                            # the other inputs share these dimensions' names, and follow
      input_ids: {min: [1, 1], opt: [32, 128], max: [64, 256]}
    pad: true                          # jobs of different lengths may share a batch
