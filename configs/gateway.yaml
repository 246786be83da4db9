# A pool that Triton's clients, curl and Prometheus can reach. Needs: pip install '.[gateway]'
#
#   trtpool export timm:resnet18.a1_in1k -o configs/resnet18.onnx
#   trtpool serve --config configs/gateway.yaml
#   curl --data-binary @photo.jpg 127.0.0.1:8000/v2/models/photos/infer
http: 127.0.0.1:8000
grpc: 127.0.0.1:8001

# To listen on any other address, a token is required.
# gateway:
#   token_file: token                  # openssl rand -hex 32 > token
#   tls: {certificate: server.pem, key: server.key}

models:
  tensors:                             # float32 in, logits out, as on Triton
    path: resnet18.onnx
  photos:                              # files in, labels out
    path: resnet18.onnx
    image: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225], resize: crop}
    postprocess: {task: classify}
