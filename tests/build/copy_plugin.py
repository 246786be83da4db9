"""A real TensorRT plugin, `CopyPlugin`, that copies its input. Importing this module registers it."""

import math

from trtpool.backends import flavour

trt = flavour.library()


class CopyPlugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    def __init__(self):
        for base in CopyPlugin.__bases__:
            base.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace = "CopyPlugin", "1", ""
        self.num_outputs = 1

    def get_capability_interface(self, kind):
        return self

    def get_output_data_types(self, input_types):
        return [input_types[0]]

    def get_output_shapes(self, inputs, shape_inputs, builder):
        return [trt.DimsExprs(inputs[0])]

    def supports_format_combination(self, position, tensors, num_inputs):
        tensor = tensors[position].desc
        return tensor.format == trt.TensorFormat.LINEAR and tensor.type == trt.float32

    def get_fields_to_serialize(self):
        return trt.PluginFieldCollection([])

    def configure_plugin(self, inputs, outputs): ...

    def on_shape_change(self, inputs, outputs): ...

    def set_tactic(self, tactic): ...

    def clone(self):
        return CopyPlugin()

    def attach_to_context(self, context):
        return CopyPlugin()

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        from trtpool.backends.cuda import check, cu

        check(cu.cuMemcpyDtoDAsync(outputs[0], inputs[0], 4 * math.prod(input_desc[0].dims), stream))


class Creator(trt.IPluginCreatorV3One):
    def __init__(self):
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = "CopyPlugin", "1", ""
        self.field_names = trt.PluginFieldCollection([])

    def create_plugin(self, name, fields, phase):
        return CopyPlugin()


creator = Creator()
assert trt.get_plugin_registry().register_creator(creator, "")
