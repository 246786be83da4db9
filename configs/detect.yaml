# Photos in, boxes in each photo's own pixels out. Needs: pip install '.[export]' transformers
#
#   hf download facebook/detr-resnet-50 config.json --local-dir configs/detr
#   echo "import transformers as t; model = t.DetrForObjectDetection.from_pretrained('facebook/detr-resnet-50')" > detr.py
#   trtpool export detr:model --input-shape 1x3x800x1066 --keep-output logits --keep-output pred_boxes -o configs/detr.onnx
#   trtpool infer --config configs/detect.yaml photos/ --draw drawn/
models:
  detr:
    path: detr.onnx
    max_batch: 4
    image:
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
      interpolation: antialias
    postprocess:
      task: detr
      threshold: 0.9
      labels_file: detr/config.json

  # An Ultralytics export (YOLOv8, YOLO11) needs no mean or std:
  # yolo:
  #   path: yolo11n.onnx
  #   image: {resize: letterbox}
  #   postprocess: {task: yolo, labels_file: coco.yaml}
