"""The protocol's gRPC messages, built at import from the table below.

Generated code would tie trtpool to one protobuf release, and would register the same names as
tritonclient, which protobuf refuses in one process. These live in a descriptor pool of their own.
Only the fields that the gateway reads or writes are listed: protobuf skips the others.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is number:name:type, with * after a repeated type. A map is, on the wire, repeated entries.
_MESSAGES = {
    "Empty": "",
    "Live": "1:live:bool",
    "Ready": "1:ready:bool",
    "ModelName": "1:name:string 2:version:string",
    "ServerMetadata": "1:name:string 2:version:string 3:extensions:string*",
    "ModelMetadata": "1:name:string 2:versions:string* 3:platform:string 4:inputs:Tensor* 5:outputs:Tensor*",
    # Inference. The raw tensors, request field 7 and response field 6, are left to `rpc_infer`.
    "Request": """1:model_name:string 2:model_version:string 3:id:string 4:parameters:Entry*
        5:inputs:Tensor* 6:outputs:RequestedOutput*""",
    "Response": "1:model_name:string 2:model_version:string 3:id:string 5:outputs:Tensor*",
    "StreamResponse": "1:error_message:string 2:infer_response:bytes",
    "Tensor": "1:name:string 2:datatype:string 3:shape:int64* 4:parameters:Entry* 5:contents:Contents",
    "RequestedOutput": "1:name:string 2:parameters:Entry*",
    "Entry": "1:key:string 2:value:Parameter",
    "Parameter": """1:bool_param:bool 2:int64_param:int64 3:string_param:string 4:double_param:double
        5:uint64_param:uint64""",
    "Contents": """1:bool_contents:bool* 2:int_contents:int32* 3:int64_contents:int64* 4:uint_contents:uint32*
        5:uint64_contents:uint64* 6:fp32_contents:float* 7:fp64_contents:double* 8:bytes_contents:bytes*""",
    # Triton's extensions.
    "ConfigResponse": "1:config:Config",
    "Config": """1:name:string 2:platform:string 4:max_batch_size:int32 5:input:ConfigInput*
        6:output:ConfigOutput* 11:dynamic_batching:Batching 17:backend:string""",
    "ConfigInput": "1:name:string 2:data_type:DataType 4:dims:int64*",
    "ConfigOutput": "1:name:string 2:data_type:DataType 3:dims:int64*",
    "Batching": "1:preferred_batch_size:int32*",
    "StatisticsResponse": "1:model_stats:Statistics*",
    "Statistics": """1:name:string 2:version:string 3:last_inference:uint64 4:inference_count:uint64
        5:execution_count:uint64 6:inference_stats:Stages 7:batch_stats:BatchStages*""",
    "Stages": """1:success:Duration 2:fail:Duration 3:queue:Duration 4:compute_input:Duration
        5:compute_infer:Duration 6:compute_output:Duration 7:cache_hit:Duration 8:cache_miss:Duration""",
    "BatchStages": """1:batch_size:uint64 2:compute_input:Duration 3:compute_infer:Duration
        4:compute_output:Duration""",
    "Duration": "1:count:uint64 2:ns:uint64",
    "IndexRequest": "2:ready:bool",
    "IndexResponse": "1:models:IndexEntry*",
    "IndexEntry": "1:name:string 2:version:string 3:state:string",
}
_DATA_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"


def _build() -> dict[str, Any]:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="kserve.proto", syntax="proto3")
    data_type = file.enum_type.add(name="DataType")
    for number, name in enumerate(_DATA_TYPES.split()):
        data_type.value.add(name=f"TYPE_{name}", number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for tag, field_name, kind in (field.split(":") for field in fields.split()):
            label = Field.LABEL_REPEATED if kind.endswith("*") else Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(tag), label=label)
            kind = kind.removesuffix("*")
            if kind.islower():
                field.type = Field.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type = Field.TYPE_MESSAGE if kind in _MESSAGES else Field.TYPE_ENUM
                field.type_name = f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


CLASSES = _build()
