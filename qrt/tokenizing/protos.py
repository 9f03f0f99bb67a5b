"""The protobuf messages that describe a language model, with the fields that qrt reads."""

from __future__ import annotations

import functools
from typing import Any

from qrt.errors import ModelError
from qrt.tokenizing.extra import library

# Each field is number:name:type. A repeated one has its type in brackets.
MESSAGES = {
    # LiteRT-LM
    "LlmMetadata": """1:start_token:Token 2:stop_tokens:[Token] 3:affixes:Roles 4:sampler:Sampler
        6:model_type:ModelType 7:template:string 8:channels:[Channel] 9:suppressed:Ids""",
    "ModelType": "2:gemma3n:Unread 3:function_gemma:Unread 4:gemma3:Unread",
    "Unread": "",
    "Channel": "2:start:string 3:end:string",
    "Token": "1:ids:Ids 2:text:string",
    "Ids": "1:ids:[int32]",
    "Roles": "1:user:Affixes 2:assistant:Affixes 3:system:Affixes",
    "Affixes": "1:prefix:string 2:suffix:string",
    "Sampler": "1:type:int32 2:top_k:int32 3:top_p:float 4:temperature:float",
    "ExecutorMetadata": "1:llm:LlmExecutor",
    "LlmExecutor": "3:masks:Masks",
    "Masks": "3:sliding_window:int32",
    # MediaPipe
    "LlmParameters": """4:start_id:int32 5:stop_texts:[string] 6:start_text:string
        7:normalizations:[int32] 8:prompt:TaskAffixes 17:affixes:TaskRoles""",
    "TaskRoles": "1:user:TaskAffixes 2:assistant:TaskAffixes 3:system:TaskAffixes",
    "TaskAffixes": "1:preamble:string 2:prefix:string 3:suffix:string",
    # SentencePiece
    "PieceModel": "1:pieces:[Piece]",
    "Piece": "1:text:string 3:type:int32",
}


def parse(name: str, content: bytes | memoryview) -> Any:
    """Fields that are not listed are kept, so the message can be changed and written again."""
    decode_error = library("google.protobuf.message").DecodeError
    try:
        return message_type(name).FromString(bytes(content))
    except decode_error as error:
        raise ModelError(f"it is damaged, or is no {name} message") from error


def message_type(name: str) -> Any:
    descriptor = _pool().FindMessageTypeByName(name)
    return library("google.protobuf.message_factory").GetMessageClass(descriptor)


@functools.cache
def _pool() -> Any:
    file = library("google.protobuf.descriptor_pb2").FileDescriptorProto(name="qrt.proto")
    for message_name, fields in MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, declared in (word.split(":") for word in fields.split()):
            type = declared.strip("[]")
            field = message.field.add(name=name, number=int(number))
            field.label = field.LABEL_OPTIONAL if type == declared else field.LABEL_REPEATED
            if type in MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{type}"
            else:
                field.type = getattr(field, f"TYPE_{type.upper()}")
    pool = library("google.protobuf.descriptor_pool").DescriptorPool()
    pool.Add(file)
    return pool
