"""Whatever is listed here has to keep working. Add to it with care, and take nothing away."""

import inspect

import qrt
import qrt.interpreter

PUBLIC = """
qrt.CustomOperator(options, inputs, outputs)
qrt.Error
qrt.Executor(model, *, threads=None, numerics='tflite', jit=True, signature=None, outputs=None)
qrt.Executor.load_state(self, state)
qrt.Executor.reset_state(self)
qrt.Executor.run(self, /, *inputs, **named)
qrt.Executor.save_state(self)
qrt.Executor.with_signature(self, signature)
qrt.InputError
qrt.LimitError
qrt.ModelError
qrt.Outputs(arrays, tensors)
qrt.Outputs.keys(self)
qrt.Outputs.real(self, key=0)
qrt.UnsupportedError
qrt.limits
qrt.register_operator(name, function, *, shapes=None)
qrt.interpreter.Delegate(library, options=None)
qrt.interpreter.Interpreter(model_path=None, model_content=None, experimental_delegates=None, \
num_threads=None, experimental_op_resolver_type=<OpResolverType.AUTO: 0>, \
experimental_preserve_all_tensors=False, experimental_disable_delegate_clustering=False, \
experimental_default_delegate_latest_features=False, \
experimental_compress_quantization_zero_points=False, \
experimental_disable_delegate_node_fusion=False, \
experimental_force_delegate_node_profiling=False, *, numerics='tflite', jit=True)
qrt.interpreter.Interpreter.allocate_tensors(self)
qrt.interpreter.Interpreter.get_input_details(self)
qrt.interpreter.Interpreter.get_output_details(self)
qrt.interpreter.Interpreter.get_signature_list(self)
qrt.interpreter.Interpreter.get_signature_runner(self, signature_key=None)
qrt.interpreter.Interpreter.get_tensor(self, tensor_index, subgraph_index=0)
qrt.interpreter.Interpreter.get_tensor_details(self, subgraph_index=0)
qrt.interpreter.Interpreter.invoke(self)
qrt.interpreter.Interpreter.num_subgraphs(self)
qrt.interpreter.Interpreter.reset_all_variables(self)
qrt.interpreter.Interpreter.resize_tensor_input(self, input_index, tensor_size, strict=False)
qrt.interpreter.Interpreter.set_tensor(self, tensor_index, value)
qrt.interpreter.Interpreter.tensor(self, tensor_index)
qrt.interpreter.InterpreterWithCustomOps(custom_op_registerers=None, **kwargs)
qrt.interpreter.OpResolverType
qrt.interpreter.SignatureRunner(interpreter=None, signature_key=None)
qrt.interpreter.SignatureRunner.get_input_details(self)
qrt.interpreter.SignatureRunner.get_output_details(self)
qrt.interpreter.install()
qrt.interpreter.load_delegate(library, options=None)
"""


def described(path, value):
    if not (inspect.isfunction(value) or "__init__" in vars(value)):
        return path
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
    return f"{path}{inspect.Signature(bare)}"


def surface(module):
    for name in sorted(module.__all__):
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        yield described(path, value)
        for attribute, member in sorted(vars(value).items() if inspect.isclass(value) else ()):
            if inspect.isfunction(member) and not attribute.startswith("_"):
                yield described(f"{path}.{attribute}", member)


def test_public_names_and_signatures():
    assert [*surface(qrt), *surface(qrt.interpreter)] == PUBLIC.strip().splitlines()


def test_every_error_is_a_qrt_error():
    errors = [getattr(qrt, name) for name in qrt.__all__ if name.endswith("Error")]
    assert all(issubclass(error, qrt.Error) for error in errors)
    assert issubclass(qrt.InputError, ValueError)
