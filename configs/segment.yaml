# Photos in, a class for every pixel out. Needs: pip install '.[export]'
#
#   trtpool export torchvision:lraspp_mobilenet_v3_large --input-shape 1x3x520x520 -o configs/lraspp.onnx
#   trtpool infer --config configs/segment.yaml photos/ --output masks.jsonl --draw drawn/
models:
  lraspp:
    path: lraspp.onnx
    max_batch: 8
    image:
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
      resize: letterbox
      interpolation: antialias
    postprocess:
      task: segment
      labels: [background, aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, dining table,
               dog, horse, motorbike, person, potted plant, sheep, sofa, train, monitor]
