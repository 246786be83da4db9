# Photos in, the five likeliest ImageNet classes out. Needs: pip install '.[export]'
#
#   trtpool export timm:resnet50.a1_in1k -o configs/resnet50.onnx
#   python -c "import timm; print(*timm.data.ImageNetInfo().label_descriptions(), sep='\n')" > configs/imagenet.txt
#   trtpool infer --config configs/classify.yaml photo.jpg
models:
  resnet50:
    path: resnet50.onnx
    precision: fp16
    image:                             # as the model was evaluated; `trtpool export` prints this
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
      resize: crop
      crop_fraction: 0.95
      interpolation: bicubic
    postprocess:
      task: classify
      top_k: 5
      labels_file: imagenet.txt
