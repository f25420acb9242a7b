"""The few fields of ONNX's file format that rewriting stages needs, on a host without `onnx`.

Protocol buffers carry every other field through unread.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# message: {field: (number in onnx.proto, type)}, where [type] is a repeated field.
MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Model": {
        "ir_version": (1, "int64"),
        "graph": (7, "Graph"),
        "opset_import": (8, ["bytes"]),
        "functions": (25, ["bytes"]),
    },
    "Graph": {
        "node": (1, ["Node"]),
        "name": (2, "string"),
        "initializer": (5, ["Tensor"]),
        "input": (11, ["Value"]),
        "output": (12, ["Value"]),
        "value_info": (13, ["Value"]),
    },
    "Node": {
        "input": (1, ["string"]),
        "output": (2, ["string"]),
        "name": (3, "string"),
        "op_type": (4, "string"),
        "attribute": (5, ["Attribute"]),
        "doc_string": (6, "string"),
        "domain": (7, "string"),
        "metadata_props": (9, ["bytes"]),
    },
    "Attribute": {
        "name": (1, "string"),
        "f": (2, "float"),
        "i": (3, "int64"),
        "g": (6, "Graph"),
        "type": (20, "int32"),
    },
    "Tensor": {
        "dims": (1, ["int64"]),
        "data_type": (2, "int32"),
        "name": (8, "string"),
        "raw_data": (9, "bytes"),
        "external_data": (13, ["Entry"]),
    },
    "Entry": {"key": (1, "string"), "value": (2, "string")},
    "Value": {"name": (1, "string"), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "TensorType")},
    "TensorType": {"elem_type": (1, "int32"), "shape": (2, "Shape")},
    "Shape": {"dim": (1, ["Dimension"])},
    "Dimension": {"dim_value": (1, "int64")},
}
FLOAT_ATTRIBUTE, INT_ATTRIBUTE = 1, 2
INT64 = 7  # as a tensor's type


def _classes(*names: str) -> list[Any]:
    field_kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="onnx_subset.proto")
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number)
            if isinstance(kind, list):
                field.label, kind = field_kinds.LABEL_REPEATED, kind[0]
            if kind in MESSAGES:
                field.type, field.type_name = field_kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field_kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


Model, Graph = _classes("Model", "Graph")
