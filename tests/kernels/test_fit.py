"""Compiles each kernel for each card, which need not be there. Use `scripts/test kernels`."""

import ast
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from rollout.ops import kernels
from rollout.ops.card import card_of
from rollout.ops.kernels import causal, overlap
from tests.cards import CARDS, report_card
from tests.kernels.launches import launches_for

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
TENSOR_MEMORY_COLUMNS = 512  # on the cards that have any
WIDEST = ("attention_gemma3", "attention_gemma4", "trainer_attention_128", "fp8_products", "int4_products")


def name_of(kernel):
    return f"{kernel.module.rpartition('.')[2]}.{kernel.__name__}"


@pytest.fixture
def target(monkeypatch):
    """target(capability) makes that card the one that the launchers and Triton see."""

    def choose(capability):
        report_card(monkeypatch, CARDS[capability])
        card_of.cache_clear()
        overlap.launch_options.cache_clear()
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, warp_size=32),
            get_current_device=lambda: capability,  # Triton keeps compiled kernels by device
            get_current_stream=lambda _: 0,
        )
        triton.runtime.driver.set_active(driver)

    return choose


@pytest.fixture
def misfits(monkeypatch, target):
    """misfits(capability, name) compiles in place of launching, and lists what the card could not hold."""
    compile_or_launch = JITFunction.run

    def find(capability, name):
        card, found, compiled = CARDS[capability], [], []

        def compile_only(kernel, *arguments, warmup, **options):
            needs = compile_or_launch(kernel, *arguments, warmup=True, **options).metadata
            compiled.append(kernel)
            if needs.shared > card.shared_bytes:
                found.append(f"{name_of(kernel)} needs {needs.shared} bytes of shared memory")
            if (needs.tmem_size or 0) > TENSOR_MEMORY_COLUMNS:
                found.append(f"{name_of(kernel)} needs {needs.tmem_size} columns of tensor memory")

        target(capability)
        monkeypatch.setattr(JITFunction, "run", compile_only)
        launches_for(card)[name]()
        assert compiled
        return found

    return find


def cases():
    for capability, card in CARDS.items():
        for name in launches_for(card):
            marks = [pytest.mark.widest] if capability == 89 and name in WIDEST else []
            yield pytest.param(capability, name, id=f"sm{capability}-{name}", marks=marks)


@pytest.mark.parametrize(("capability", "name"), list(cases()))
def test_it_compiles_and_fits(misfits, capability, name):
    assert misfits(capability, name) == []


@pytest.mark.widest
def test_a_tile_that_is_too_large_is_found(misfits, monkeypatch):
    on_hopper = causal.tiling_of(256, True, CARDS[90])
    monkeypatch.setattr(causal, "tiling_of", lambda *_: on_hopper)
    [misfit] = misfits(89, "attention_gemma3")
    assert misfit.startswith("causal._attend needs")


@pytest.mark.widest
def test_no_kernel_is_left_out(target, monkeypatch):
    launched = set()
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *_, **__: launched.add(name_of(kernel)))
    target(90)
    for launch in launches_for(CARDS[90]).values():
        launch()
    assert launched == {
        f"{path.stem}.{node.func.value.id}"
        for path in Path(kernels.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)
    }
