"""Modules compile on other threads, and give the same code however many there are."""

import threading
from unittest import mock

import pytest

import qrt
from qrt.compiler import libllvm, llvm

pytest.importorskip("llvmlite")


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    monkeypatch.setattr(qrt.limits, "cache_bytes", 0)
    yield
    assert "qrt-compile" not in [thread.name for thread in threading.enumerate()]


def module(number, body=None):
    return llvm.module_text({f"i64 @f{number}()": body or f"ret i64 {number}"}, [])


def compiled(modules):
    return llvm.compile(modules, "x86_64", ())


def test_the_code_does_not_depend_on_the_threads():
    modules = [module(number) for number in range(9)]
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
        alone = compiled(modules)
    assert len(alone.symbols) == 9
    for cores in 1, 4:
        with mock.patch.object(llvm, "usable_cores", return_value=cores):
            assert compiled(modules) == alone


def test_a_module_compiles_while_the_next_is_being_written():
    started, generate = threading.Event(), libllvm.generate

    def modules():
        yield module(0)
        assert started.wait(60)
        yield module(1)

    with mock.patch.object(libllvm, "generate", lambda *x: started.set() or generate(*x)):
        assert set(compiled(modules()).symbols) == {"f0", "f1"}


def test_the_caller_has_a_core_until_it_waits(monkeypatch):
    monkeypatch.setattr(llvm, "usable_cores", lambda: 2)
    side_by_side, generate = threading.Barrier(2, timeout=60), libllvm.generate

    def in_pairs(*arguments):
        side_by_side.wait()
        return generate(*arguments)

    def modules():
        yield from map(module, range(4))
        assert [thread.name for thread in threading.enumerate()].count("qrt-compile") == 1

    monkeypatch.setattr(libllvm, "generate", in_pairs)
    assert len(compiled(modules()).symbols) == 4


@pytest.mark.parametrize(
    ("body", "cause"),
    [("return", "expected instruction"), ("%x = add i64 %x, 1\nret i64 %x", "their own value")],
)
def test_a_faulty_module_raises_llvms_message(body, cause):
    with pytest.raises(RuntimeError, match=cause):
        compiled([module(0), module(1, body), module(2)])


def test_ctrl_c_drops_the_modules_that_have_not_started(monkeypatch):
    monkeypatch.setattr(llvm, "usable_cores", lambda: 1)
    joining, join = threading.Event(), threading.Thread.join
    monkeypatch.setattr(threading.Thread, "join", lambda thread: joining.set() or join(thread))

    def modules():
        yield from map(module, range(5))
        raise KeyboardInterrupt

    with (
        mock.patch.object(libllvm, "generate", side_effect=lambda *_: joining.wait(60)) as generate,
        pytest.raises(KeyboardInterrupt),
    ):
        compiled(modules())
    assert generate.call_count <= 1
