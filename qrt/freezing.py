"""What qrt imports by name, written as import statements, which is all that PyInstaller sees.

This module never runs. tests/test_deployment.py names any module that it has to add.
"""

# ruff: noqa: F401
# mypy: disable-error-code="import-untyped, import-not-found"

import hashlib
import pkgutil
import zipfile

import blake3
import google.protobuf.descriptor_pb2
import google.protobuf.descriptor_pool
import google.protobuf.message
import google.protobuf.message_factory
import sentencepiece
import tokenizers

import qrt.backend_cpu.arithmetic.binary
import qrt.backend_cpu.arithmetic.conversion
import qrt.backend_cpu.arithmetic.elementwise
import qrt.backend_cpu.arithmetic.output_stage
import qrt.backend_cpu.arithmetic.products
import qrt.backend_cpu.arithmetic.unary
import qrt.backend_cpu.arithmetic.verification
import qrt.backend_cpu.backward
import qrt.backend_cpu.checks
import qrt.backend_cpu.control.flow
import qrt.backend_cpu.control.resources
import qrt.backend_cpu.custom
import qrt.backend_cpu.layer
import qrt.backend_cpu.nn.convolution
import qrt.backend_cpu.nn.detection
import qrt.backend_cpu.nn.embedding
import qrt.backend_cpu.nn.matmul
import qrt.backend_cpu.nn.mediapipe
import qrt.backend_cpu.nn.normalization
import qrt.backend_cpu.nn.pool
import qrt.backend_cpu.nn.resize
import qrt.backend_cpu.nn.softmax
import qrt.backend_cpu.nn.spectral
import qrt.backend_cpu.nn.window
import qrt.backend_cpu.recurrent.integer_lstm
import qrt.backend_cpu.recurrent.lstm
import qrt.backend_cpu.recurrent.lstm_operands
import qrt.backend_cpu.recurrent.operands
import qrt.backend_cpu.recurrent.sequences
import qrt.backend_cpu.registry
import qrt.backend_cpu.scales
import qrt.backend_cpu.tensor.concatenation
import qrt.backend_cpu.tensor.creation
import qrt.backend_cpu.tensor.gather
import qrt.backend_cpu.tensor.padding
import qrt.backend_cpu.tensor.random
import qrt.backend_cpu.tensor.reduce
import qrt.backend_cpu.tensor.scatter
import qrt.backend_cpu.tensor.search
import qrt.backend_cpu.tensor.stablehlo
import qrt.backend_cpu.tensor.text
import qrt.backend_cpu.tensor.views
import qrt.backend_cpu.user_operators
import qrt.cker
import qrt.format.containers
import qrt.jit.lowering.attention
import qrt.jit.lowering.attention_pattern
import qrt.jit.lowering.backward
import qrt.jit.lowering.context
import qrt.jit.lowering.control
import qrt.jit.lowering.conv3d
import qrt.jit.lowering.convolution
import qrt.jit.lowering.creation
import qrt.jit.lowering.detection
import qrt.jit.lowering.division
import qrt.jit.lowering.elementwise
import qrt.jit.lowering.gather
import qrt.jit.lowering.hybrid
import qrt.jit.lowering.indexing
import qrt.jit.lowering.int16_matmul
import qrt.jit.lowering.int16_softmax
import qrt.jit.lowering.moments
import qrt.jit.lowering.movement
import qrt.jit.lowering.normalization
import qrt.jit.lowering.products
import qrt.jit.lowering.quantized
import qrt.jit.lowering.random
import qrt.jit.lowering.recorder
import qrt.jit.lowering.recurrence
import qrt.jit.lowering.recurrent
import qrt.jit.lowering.reductions
import qrt.jit.lowering.resize
import qrt.jit.lowering.reusable
import qrt.jit.lowering.rules
import qrt.jit.lowering.search
import qrt.jit.lowering.softmax
import qrt.jit.lowering.sparse
import qrt.jit.lowering.spectral
import qrt.jit.lowering.svdf
import qrt.jit.lowering.tables
import qrt.jit.lowering.unpooling
import qrt.jit.lowering.winograd
import qrt.language.sandbox
