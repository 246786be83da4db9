"""What runs a model: TensorRT on a GPU, or ONNX Runtime on the CPU. Importing this loads neither."""
