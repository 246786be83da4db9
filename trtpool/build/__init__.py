"""From a trained model to a verified engine. Importing this loads neither ONNX nor TensorRT."""
