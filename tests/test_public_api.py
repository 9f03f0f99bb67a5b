"""Whatever is listed here has to keep working. Add to it with care, and take nothing away."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import qrt
import qrt.cker
import qrt.interpreter
from qrt.cli import COMMANDS, main

PUBLIC = """
qrt.CustomOperator(options, inputs, outputs)
qrt.Error
qrt.Executor(model, *, threads=None, numerics='default', precision='float32', jit=True, \
signature=None, outputs=None, feedback=None, compiled=None)
qrt.Executor.load_state(self, state)
qrt.Executor.reset_state(self)
qrt.Executor.run(self, /, *inputs, **named)
qrt.Executor.save_state(self)
qrt.Executor.with_signature(self, signature, *, feedback=None)
qrt.Generator(model, *, tokenizer=None, template=None, context=None, threads=None, \
precision='float32', jit=True, compiled=None)
qrt.Generator.stream(self, prompt, *, raw=False, thinking=None, json_schema=None, max_tokens=None, \
temperature=None, top_k=None, top_p=None, repetition_penalty=None, seed=None, stop=None)
qrt.Generator.tokens(self, ids, *, max_tokens=None, temperature=None, top_k=None, top_p=None, \
repetition_penalty=None, seed=None, stop=None)
qrt.InputError
qrt.LimitError
qrt.ModelError
qrt.Outputs(arrays, tensors)
qrt.Outputs.keys(self)
qrt.Outputs.real(self, key=0)
qrt.Prediction(classes=None, rankings=None, boxes=None, poses=None, masks=None, segments=None, \
mask=None, values=None, class_names=None, step=None, start=None, end=None, outputs=None, \
notes=(), warnings=(), picture=None, threshold=0.0)
qrt.Prediction.draw(self)
qrt.Predictor(model, *, labels=None, top=None, threshold=None, decoder=None, resize=None, \
pixels=None, mean=None, std=None, fps=None, sample_rate=None, window=None, hop=None, \
front_end=None, frame_hop=None, stored=False, \
zeros=(), tokenizer=None, threads=None, numerics='default', precision='float32', jit=True, \
signature=None, compiled=None)
qrt.Predictor.predict(self, source, *others, rate=None)
qrt.Predictor.stream(self, source, *others, rate=None)
qrt.Trainer(model, *, loss='categorical_crossentropy', optimizer='adam', learning_rate=None, \
momentum=None, weight_decay=0.0, trainable='head', labels=None, threads=None)
qrt.Trainer.evaluate(self, x, targets)
qrt.Trainer.load_checkpoint(self, path)
qrt.Trainer.save(self, path)
qrt.Trainer.save_checkpoint(self, path)
qrt.Trainer.step(self, x, targets)
qrt.UnsupportedError
qrt.limits
qrt.quantize(model, inputs=None, output=None, *, weights=None, activations=None, io=None, \
block_size=None, per_tensor_dense=False, equalize=True, keep=(), min_snr=None, \
min_agreement=None, resize=None, mean=None, std=None, sample_rate=None, front_end=None, \
frame_hop=None, tokenizer=None, signature=None, \
threads=None, numerics='default')
qrt.register_operator(name, function, *, shapes=None)
qrt.interpreter.CompiledModel(entries, environment)
qrt.interpreter.CompiledModel.close(self)
qrt.interpreter.CompiledModel.create_input_buffer_by_name(self, signature_key, input_name)
qrt.interpreter.CompiledModel.create_input_buffers(self, signature_index)
qrt.interpreter.CompiledModel.create_output_buffer_by_name(self, signature_key, output_name)
qrt.interpreter.CompiledModel.create_output_buffers(self, signature_index)
qrt.interpreter.CompiledModel.get_input_buffer_requirements(self, input_index, signature_index=0)
qrt.interpreter.CompiledModel.get_input_tensor_details(self, signature_key)
qrt.interpreter.CompiledModel.get_num_signatures(self)
qrt.interpreter.CompiledModel.get_output_buffer_requirements(self, output_index, signature_index=0)
qrt.interpreter.CompiledModel.get_output_tensor_details(self, signature_key)
qrt.interpreter.CompiledModel.get_signature_by_index(self, index)
qrt.interpreter.CompiledModel.get_signature_index(self, key)
qrt.interpreter.CompiledModel.get_signature_list(self)
qrt.interpreter.CompiledModel.is_fully_accelerated(self)
qrt.interpreter.CompiledModel.resize_input_tensor(self, input_index, dims, signature_index=0, \
strict=True)
qrt.interpreter.CompiledModel.resize_input_tensor_by_name(self, signature_key, input_name, dims, \
strict=True)
qrt.interpreter.CompiledModel.run_by_index(self, signature_index, input_buffers, output_buffers)
qrt.interpreter.CompiledModel.run_by_name(self, signature_key, input_map, output_map)
qrt.interpreter.Delegate(library, options=None)
qrt.interpreter.Interpreter(model_path=None, model_content=None, experimental_delegates=None, \
num_threads=None, experimental_op_resolver_type=<OpResolverType.AUTO: 0>, \
experimental_preserve_all_tensors=False, experimental_disable_delegate_clustering=False, \
experimental_default_delegate_latest_features=False, \
experimental_compress_quantization_zero_points=False, \
experimental_disable_delegate_node_fusion=False, \
experimental_force_delegate_node_profiling=False, *, numerics=None, jit=True)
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
qrt.interpreter.TensorBuffer(array, *, borrowed=False)
qrt.interpreter.TensorBuffer.destroy(self)
qrt.interpreter.TensorBuffer.get_tensor_details(self)
qrt.interpreter.TensorBuffer.read(self, num_elements, output_dtype)
qrt.interpreter.TensorBuffer.write(self, data_array)
qrt.interpreter.install()
qrt.interpreter.load_delegate(library, options=None)
qrt.cker.EltwiseParams(alg, alpha=0.0, beta=0.0, src_quantization=None, dst_quantization=None)
qrt.cker.LRNParams(alg='across_channels', local_size=5, alpha=0.0001, beta=0.75, k=1.0, axis=1)
qrt.cker.RNNParams(cell_kind, direction='left2right', prop_kind='forward_training', \
activation_kind='tanh', alpha=0.0)
qrt.cker.SoftmaxParams(beta=1.0, axis=-1, input_multiplier=0, input_left_shift=0, \
reverse_scaling_divisor=0, reverse_scaling_right_shift=0, diff_min=0, zero_point=0, scale=0.0, \
table=None, uint8_table1=None, uint8_table2=None, fixed_point_table=None, input_scale=0.0, \
dtype=None)
qrt.cker.SoftmaxParams.quantized(self, input_scale, scale, zero_point, dtype, method='fixed_point')
qrt.cker.eltwise(params, src)
qrt.cker.eltwise_backward(params, data, diff_dst)
qrt.cker.log_softmax(params, src)
qrt.cker.log_softmax_backward(params, dst, diff_dst)
qrt.cker.lrn(params, src)
qrt.cker.lrn_backward(params, src, diff_dst)
qrt.cker.rnn(params, *, src_layer, weights_layer, weights_iter, bias=None, src_iter=None, \
src_iter_c=None, weights_peephole=None, weights_projection=None)
qrt.cker.rnn_backward(params, result, *, diff_dst_layer=None, diff_dst_iter=None, \
diff_dst_iter_c=None)
qrt.cker.softmax(params, src)
qrt.cker.softmax_backward(params, dst, diff_dst)
"""

MODEL_FLAGS = "--help --json --numerics --no-jit --signature"
INPUT_FLAGS = "--resize --pixels --mean --std --sample-rate --stored --zeros --tokenizer"
INPUT_FLAGS += " --front-end --frame-hop"
RUN_FLAGS = f"{MODEL_FLAGS} --threads {INPUT_FLAGS}"
PLAN_FLAGS = "--compiled --precision"
FLAGS = {
    "run": f"{RUN_FLAGS} {PLAN_FLAGS} --labels --top --threshold --values --output --dequantize "
    "--draw --resume --scheduler --decoder --hop --window --fps",
    "eval": f"{RUN_FLAGS} {PLAN_FLAGS} --labels --plot --scheduler --target --task "
    "--threshold --decoder",
    "generate": "--help --json --no-jit --threads --tokenizer --context --system --raw "
    "--max-tokens --compiled --temperature --top-k --top-p --seed --repetition-penalty --stop "
    "--precision --thinking --no-thinking --json-schema --template",
    "quantize": f"{RUN_FLAGS} --output --weights --activations --io --block-size "
    "--per-tensor-dense --no-equalize --min-snr --min-agreement --keep",
    "train": f"--help --json --threads {INPUT_FLAGS} --output --trainable --window "
    "--keep-head --plot --checkpoint --resume --epochs --batch-size --validation --seed --loss "
    "--optimizer --learning-rate --momentum --weight-decay --no-balance --flip --crop "
    "--target --task",
    "export": "--help --json --output --name --target --list-targets --numerics --signature "
    "--shape --tensor --feedback --capacity-scale",
    "compile": "--help --json --output --target --shape --numerics --precision --tensor "
    "--feedback --threads",
    "compare": f"{RUN_FLAGS} {PLAN_FLAGS} "
    "--kernels --layers --random --seed --tolerance --peer-python --plot",
    "bench": f"{RUN_FLAGS} {PLAN_FLAGS} --input --reference --rounds --peer-python",
    "profile": f"{RUN_FLAGS} {PLAN_FLAGS} --runs --trace",
    "inspect": f"{MODEL_FLAGS} {PLAN_FLAGS} --peer-python --layers --layer --plan",
    "cache": "--help --json --clear",
}
LIMITS = """
tensor_bytes arena_bytes operators tensors nesting work loop_seconds archive_bytes image_pixels
cache_bytes
"""
ROOT = Path(__file__).parents[1]


def described(path, value):
    if not (inspect.isfunction(value) or (inspect.isclass(value) and "__init__" in vars(value))):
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
    found = [line for module in (qrt, qrt.interpreter, qrt.cker) for line in surface(module)]
    assert found == PUBLIC.strip().splitlines()


@pytest.mark.parametrize("command", COMMANDS)
def test_flags(command, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    listed = re.findall(r"^  (?:-\w\b[^-]*)?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert sorted(listed) == sorted(FLAGS[command].split())
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/**/*.md"))
    assert set(listed) - set(re.findall(r"(?<![\w-])--[\w-]+", manual)) == set()


def test_environment_variables():
    sources = "".join(path.read_text("utf-8") for path in ROOT.glob("qrt/**/*.py"))
    assert set(re.findall(r"\bQRT_\w+", sources)) == {
        "QRT_CACHE_DIR",
        "QRT_COMPILED",
        "QRT_ISA",
        "QRT_MAX_",
    }


def test_limits_are_attributes_and_a_misspelt_one_is_refused():
    assert [field.name for field in dataclasses.fields(qrt.limits)] == LIMITS.split()
    with pytest.raises(AttributeError):
        qrt.limits.tensor_size = 1


def test_what_describes_a_tensor():
    (image,) = qrt.Executor(ROOT / "models/digits_int8.tflite").inputs
    assert {"name", "shape", "shape_signature", "dtype", "quantization"} <= set(dir(image))
    assert {"scale", "zero_point", "scales", "zero_points", "axis"} <= set(dir(image.quantization))


def test_every_error_is_a_qrt_error():
    errors = [getattr(qrt, name) for name in qrt.__all__ if name.endswith("Error")]
    assert {issubclass(error, qrt.Error) for error in errors} == {True}
    assert issubclass(qrt.InputError, ValueError)
