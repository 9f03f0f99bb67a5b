"""The peers' public classes, with their names, arguments and types of error."""

from __future__ import annotations

import enum
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qrt.errors import InputError
from qrt.format import load
from qrt.graph import Shape
from qrt.interpreter.details import Details, operator_details
from qrt.interpreter.errors import ArgumentTypeError, DelegateError, raised_as
from qrt.interpreter.history import History
from qrt.interpreter.subgraph import Subgraph
from qrt.runtime.session import Options, Session

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_LARGEST_SIZE = 2**31 - 1
_NO_DELEGATES = "qrt runs on the CPU with its own kernels, and cannot use a delegate"


class OpResolverType(enum.Enum):
    """The peers' sets of kernels. qrt gives the reference kernels' integers under each."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


_WITHOUT_XNNPACK = "BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"


class Delegate:
    """Always refused."""

    def __init__(self, library: str, options: Mapping[str, Any] | None = None) -> None:
        raise DelegateError(f"{_NO_DELEGATES} such as {library}: leave it out")


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> Delegate:
    """Always refused, with an error that the usual fallbacks to the CPU catch."""
    return Delegate(library, options)


class Interpreter:
    """Runs a model through the peers' API. Like theirs, it serves one thread at a time.

    The experimental flags tune the peers' internals, and change nothing here. `numerics` and `jit`
    are qrt's own, as in `qrt.Executor`. A resolver without XNNPACK makes "tflite" the default.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
        *,
        numerics: str | None = None,
        jit: bool = True,
    ) -> None:
        # By name, since the peers' own enums are as good as this module's.
        if type(experimental_op_resolver_type).__name__ != OpResolverType.__name__:
            raise InputError(f"{experimental_op_resolver_type!r} is not an OpResolverType")
        source = model_path or model_content
        if not source or (model_path and model_content):
            raise InputError("give either `model_path` or `model_content`")
        if experimental_delegates:
            raise DelegateError(f"{_NO_DELEGATES}: leave out experimental_delegates")
        if numerics is None:
            is_reference = experimental_op_resolver_type.name in _WITHOUT_XNNPACK
            numerics = "tflite" if is_reference else "default"
        with raised_as(InputError):
            self._session = Session(load(source), Options(numerics, jit, num_threads))
        self._history = History(self._session.state)
        self._main = Subgraph(self._session, 0, self._history)
        self._subgraphs = {0: self._main}
        self.experimental_compress_quantization_zero_points = (
            experimental_compress_quantization_zero_points
        )

    def allocate_tensors(self) -> None:
        """Plan and compile the model for its inputs' present shapes."""
        self._main.allocate()

    def resize_tensor_input(
        self, input_index: int, tensor_size: ArrayLike, strict: bool = False
    ) -> None:
        """With `strict`, only the dimensions that are -1 in `shape_signature` may change."""
        self._main.resize(input_index, _as_shape(tensor_size), strict)

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        """Copy a value of the tensor's exact type and shape into it."""
        self._main.set(tensor_index, value)

    def invoke(self) -> None:
        """Run the model on the tensors that were set."""
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> np.ndarray:
        """A copy of any tensor. An inner one has the value that the last run gave it."""
        return (self._subgraph(subgraph_index) if subgraph_index else self._main).get(tensor_index)

    def tensor(self, tensor_index: int) -> Callable[[], np.ndarray]:
        """A function that returns a view of the tensor. Let go of the view before `invoke`."""
        return functools.partial(self._main.view, tensor_index)

    def reset_all_variables(self) -> None:
        """Reset the state of recurrent operators. As in the peers, resource variables stay."""
        self._session.state.reset_variables(0)

    def get_input_details(self) -> list[Details]:
        return [self._main.details(at) for at in self._main.graph.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._main.details(at) for at in self._main.graph.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        subgraph = self._subgraph(subgraph_index)
        return [subgraph.details(at) for at in range(len(subgraph.graph.tensors))]

    def num_subgraphs(self) -> int:
        return len(self._session.model.graphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {side: list(names) for side, names in sides.items()}
            for key, sides in self._get_full_signature_list().items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """The key may be left out if the model has one signature."""
        signatures = self._session.model.signatures
        if signature_key is None and len(signatures) == 1:
            (signature_key,) = signatures
        return SignatureRunner(self, signature_key)

    # Private in the peers too, but much used.

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {
                "inputs": dict(sorted(signature.inputs.items())),
                "outputs": dict(sorted(signature.outputs.items())),
            }
            for key, signature in sorted(self._session.model.signatures.items())
        }

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        return self._subgraph(subgraph_index).details(tensor_index)

    def _get_op_details(self, op_index: int) -> Details:
        return operator_details(self._main.graph, int(op_index))

    def _get_ops_details(self) -> list[Details]:
        return [self._get_op_details(index) for index in range(len(self._main.graph.operators))]

    def _subgraph(self, index: int) -> Subgraph:
        if not 0 <= index < self.num_subgraphs():
            raise InputError(f"there is no subgraph {index}: the model has {self.num_subgraphs()}")
        if index not in self._subgraphs:
            self._subgraphs[index] = Subgraph(self._session, index, self._history)
        return self._subgraphs[index]

    def __reduce__(self) -> Any:
        raise ArgumentTypeError(
            "an Interpreter cannot be pickled or copied, but a qrt.Executor can"
        )


class InterpreterWithCustomOps(Interpreter):
    """Native registerers are refused: qrt takes custom operators in Python."""

    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **kwargs: Any) -> None:
        if custom_op_registerers:
            raise InputError("qrt cannot load native operators: use qrt.register_operator")
        super().__init__(**kwargs)


class SignatureRunner:
    """Runs one signature. It resizes and allocates by itself."""

    def __init__(
        self, interpreter: Interpreter | None = None, signature_key: str | None = None
    ) -> None:
        if interpreter is None:
            raise InputError("get a SignatureRunner from Interpreter.get_signature_runner()")
        signatures = interpreter._get_full_signature_list()
        if signature_key is None or signature_key not in signatures:
            raise InputError(
                f"there is no signature {signature_key!r}: the model has {list(signatures)}"
            )
        self._inputs, self._outputs = signatures[signature_key].values()
        # Private in the peers too, but packages such as ai-edge-quantizer read them.
        self._interpreter, self._signature_key = interpreter, signature_key
        self._subgraph_index = interpreter._session.model.signatures[signature_key].graph
        self._subgraph = interpreter._subgraph(self._subgraph_index)

    def __call__(self, /, **kwargs: ArrayLike) -> dict[str, np.ndarray]:
        if kwargs.keys() != self._inputs.keys():
            raise InputError(f"the signature takes {list(self._inputs)}, not {list(kwargs)}")
        subgraph = self._subgraph
        if not subgraph.is_ready_for(self._inputs, kwargs):
            for name, at in self._inputs.items():
                subgraph.resize(at, np.shape(kwargs[name]), strict=False)
            subgraph.allocate()
        for name, at in self._inputs.items():
            subgraph.set(at, kwargs[name])
        subgraph.invoke()
        return {name: subgraph.get(at) for name, at in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(at) for name, at in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(at) for name, at in self._outputs.items()}


def _as_shape(sizes: Any) -> Shape:
    if type(sizes) is tuple or type(sizes) is list:
        for size in sizes:
            if type(size) is not int or size > _LARGEST_SIZE:
                break
        else:
            return tuple(sizes)  # NumPy would take as long as a small model's run.
    try:
        shape = np.array(sizes, np.int32)
    except TypeError as error:
        raise ArgumentTypeError(f"a shape holds whole numbers, not {sizes!r}") from error
    if shape.ndim != 1:
        raise InputError(f"a shape is a list of whole numbers, not {sizes!r}")
    return tuple(shape.tolist())
